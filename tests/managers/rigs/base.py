"""What the contract needs of a manager, and the three managers that the fleet already has."""

from pathlib import Path

from tests.fleet.daemons import Daemon
from tests.safety.rig import QUICK, switch_for

TOOLS = Path(__file__).resolve().parents[3] / ".tools"
PATIENT = {**QUICK, "deadline": "110s"}
"""The clients are heavy programs, and the machine may be busy."""
IMPATIENT = {"grace": "100ms", "settle": "100ms", "deadline": "6s"}
"""For a step that has to wait for its time to run out."""


class Rig:
    key = None
    holds = True
    """Whether a halt should report `held`, and `provoke` start nothing."""
    not_found = "failed"
    options = ()

    def __init__(self, fleet, server=None, **options):
        self.fleet = fleet
        self.server = self.node = server or fleet.server("a", **dict(self.options, **options))

    def add(self, name, kind="plain", *, start=True, **settings):
        """A sample daemon that this manager knows."""
        daemon = Daemon(self.node, name, kind).install()
        self.declare(daemon, start, **settings)
        return daemon.wait_until_up() if start else daemon

    def add_all(self, kinds, idle):
        return {name: self.add(name, kind, start=name not in idle) for name, kind in kinds.items()}

    def declare(self, daemon, start):
        """Tell the manager of it, and start it if `start`."""

    def provoke(self):
        """Do what makes this manager start its daemons by itself, and wait until it has."""

    def value(self, name):
        return name

    def absent(self):
        return self.entry("nothing")

    def entry(self, name, role="trading", **keys):
        return {"servers": "a", "role": role, self.key: self.value(name), **keys}

    def switch(self, *names, **sections):
        entries = {name: self.entry(name) for name in names} | sections.pop("entries", {})
        return switch_for(self.fleet, entries=entries, **{"timing": PATIENT, **sections})


class Process(Rig):
    key, holds = "process", False

    def declare(self, daemon, start):
        if start:
            daemon.start()

    def value(self, name):
        return Daemon(self.server, name).process

    def absent(self):
        """No match is all that a stopped process looks like. Only its user can be missing."""
        return self.entry("nothing", process={"match": "^/srv/nothing", "user": "nobody-here"})


class Command(Process):
    key, not_found = "command", "unknown"

    def value(self, name):
        process = super().value(name)
        find = f"pgrep -f '{process['match']}'"
        return {**process, "stop": f"kill $({find})", "status": f"{find} || exit 3"}

    def absent(self):
        return self.entry("nothing", command={"stop": "nothingctl stop", "status": "nothingctl status"})


class Systemd(Rig):
    key, options = "systemd", (("systemd", True),)

    def declare(self, daemon, start):
        self.server.service(daemon.name, daemon.kind, service="KillMode=process", start=start, enable=start)

    def provoke(self):
        self.server.systemctl("start", "multi-user.target", "graceful", "stubborn", "leaky")


class Account(Rig):
    """Each daemon has a user to itself."""

    key = "account"

    def add(self, name, kind="plain", *, start=True):
        self.server.uids[name] = uid = 1_000_000 + self.server.number * 20 + len(self.server.uids)
        self.server.run(f"echo {name}:x:{uid}:{uid}::/:/bin/sh >>/etc/passwd")
        return self.server.daemon(name, kind, user=name, start=start)

    def value(self, name):
        return {"user": name, "start": Daemon(self.server, name).start_command}
