"""One server's checks: the login, the state folder, each daemon and each env file."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from killswitch.drill.masking import masked
from killswitch.drill.result import check
from killswitch.inventory import Inventory, Server
from killswitch.model import Kind, Role, Status, Step
from killswitch.plan import ServerPlan
from killswitch.remote import Event, Outcome, folder, jobs
from killswitch.remote.targets import Target
from killswitch.switch.context import Context
from killswitch.switch.verdicts import excuse
from killswitch.text import count, printable

LOGIN, FOLDER = "login", "state folder"


@dataclass
class _Report:
    """What the server said of one target."""

    flaws: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    matches: dict[int, dict[str, Any]] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    summary: list[str] | None = None
    """None until the server has finished with it."""


async def rehearse(context: Context, plan: ServerPlan) -> list[Step]:
    """Ask the server whether this plan would work."""
    server, site = plan.server, context.site(plan.server)
    targets = [
        *(context.targets[daemon.name] for daemon in plan.daemons),
        *(target for target in site.daemons if target.role is Role.PROTECTED),
        *map(Target.of, plan.env_files),
    ]
    gated = [daemon.name for daemon in plan.daemons if daemon.gated and daemon.role is Role.TRADING]
    outcome = await context.fleet.run(server, jobs.rehearsal_job(site, targets, gated))
    reports = {key: _Report() for key in ("folder", *map(str, range(len(targets))))}
    _read_records(reports["folder"], folder.read(outcome.events, context.inventory.name))
    for event in outcome.events:
        if report := reports.get(event.padded(1)[0]):
            _take(report, event, context.inventory)
    _warn_of_overlaps(dict(zip(targets, list(reports.values())[1:], strict=True)))
    named = [(Kind.RECORD, FOLDER), *((target.kind, target.name) for target in targets)]
    steps = (
        _step(Step(kind, name, server.name, Status.UNKNOWN), report, outcome.error)
        for (kind, name), report in zip(named, reports.values(), strict=True)
    )
    return [excuse(step, server) for step in (_login(server, outcome), *steps)]


def _read_records(report: _Report, found: folder.Folder) -> None:
    report.flaws += found.faults
    if found.halts:
        report.warnings.append("it holds a halt; see `killswitch status`")


def _with_remedy(error: str) -> str:
    return error if ";" in error else f"{error}; check that it is up and that ssh reaches it"


def _login(server: Server, outcome: Outcome) -> Step:
    users = [event.padded(1)[0] for event in outcome.events if event.name == "login"]
    if not users:
        return Step(Kind.RECORD, LOGIN, server.name, Status.UNKNOWN, detail=_with_remedy(outcome.error))
    back = "it is marked as retired, but it answers; remove `retired`" if server.retired else ""
    return check(LOGIN, server.name, "", f"as {users[0]}", back)


def _take(report: _Report, event: Event, inventory: Inventory) -> None:
    _, first, second, members, command = event.padded(5)
    if event.name == "flaw":
        report.flaws.append(first)
    elif event.name == "caution":
        report.warnings.append(first)
    elif event.name == "file":
        report.files.append(printable(first))
    elif event.name == "checked":
        report.summary = [first, second]
    elif event.name == "match" and first.isascii() and first.isdigit():
        shown = masked(command[:2000], (os.environ.get(name, "") for name in inventory.secret_names))
        match = {"user": printable(second), "command": shown, "descendants": members.count("/")}
        report.matches[int(first[:10])] = {"pid": int(first[:10]), **match}


def _warn_of_overlaps(reports: dict[Target, _Report]) -> None:
    owners: dict[int, str] = {}
    for target, report in reports.items():
        for pid in report.matches:
            if (other := owners.setdefault(pid, target.name)) != target.name:
                report.warnings.append(f"it matches a process of {other}, and would stop that; narrow it")


def _step(step: Step, report: _Report, error: str) -> Step:
    lists = {
        "warnings": [printable(warning) for warning in dict.fromkeys(report.warnings)],
        "matches": list(report.matches.values()),
        "files": list(dict.fromkeys(report.files)),
    }
    step = replace(step, data={key: found for key, found in lists.items() if found})
    if report.flaws:
        return replace(step, status=Status.FAILED, detail=printable("; ".join(dict.fromkeys(report.flaws))))
    if report.summary is None:
        return replace(step, detail=_with_remedy(error or f"{step.server} did not report it"))
    return replace(step, status=Status.DONE, detail=printable("; ".join(_summary(step, report.summary))))


def _summary(step: Step, said: Sequence[str]) -> Iterator[str]:
    if files := step.data.get("files"):
        yield f"would lock {count(len(files), 'file')}"
    yield from filter(None, said)
