"""Running a drill, and reading its findings."""

import os
import stat

from tests.fleet import PHRASE, PIN

QUICK = {"grace": "300ms", "settle": "100ms", "deadline": "30s"}
LIVE = ("--live", "--yes", "--confirm", PHRASE)


def drill(controller, *arguments, **options):
    return controller.run("drill", *arguments, "--json", **options)


def live(controller, *arguments, watch="0", **options):
    return drill(controller, *arguments, *LIVE, "--watch", watch, **{"pin": PIN, **options})


def failures(run, phase="check"):
    """Each failure's detail, by `server name` or just the name. Every one must give a remedy."""
    bad = [s for s in run.json["steps"] if s["status"] in ("failed", "unknown") and not s.get("excused")]
    assert run.json["steps"][: len(bad)] == bad, "failures come first"
    assert run.code == int(bool(bad)), run
    found = {_place(step): step["detail"] for step in bad if step["data"]["phase"] == phase}
    assert phase != "check" or all(";" in detail for detail in found.values()), found
    return found


def cautions(run):
    """Each step's warnings as one text."""
    warned = {_place(step): step["data"].get("warnings", []) for step in run.json["steps"]}
    assert all(";" in warning for warnings in warned.values() for warning in warnings), warned
    return {place: " | ".join(warnings) for place, warnings in warned.items()}


def assert_says(found, expected):
    """Exactly these places have a finding, each with these words."""
    assert found.keys() == expected.keys(), found
    assert {place: text for place, text in found.items() if expected[place] not in text} == {}


def entry(daemon, role="trading", **keys):
    return {"servers": daemon.server.name, "role": role, "process": daemon.process, **keys}


def unit(daemon, role="trading", **keys):
    return {"servers": daemon.server.name, "role": role, "systemd": {"unit": daemon.name, **keys}}


def files(server):
    """Every file and folder that the server keeps, with all that a write or a chmod would change."""
    found = {}
    for root in ("/srv", "/tmp", "/var/lib", "/etc", "/usr/local/sbin"):
        top = server.disk / root[1:]
        for path in (top, *top.rglob("*")):
            facts = os.lstat(path)
            content = path.read_bytes() if stat.S_ISREG(facts.st_mode) else None
            found[str(path.relative_to(server.disk))] = (
                content,
                facts.st_mode,
                facts.st_uid,
                facts.st_ino,
                facts.st_mtime_ns,
            )
    return found


def _place(step):
    return " ".join(filter(None, (step["server"], step["name"])))
