"""The units, containers and supervisor programs on the servers, as entries that lack only a role."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from killswitch.init.entries import Entry, accepts_daemon, by_reason, flow
from killswitch.inventory import Inventory
from killswitch.inventory.errors import quoted
from killswitch.remote import Fleet, Job, Outcome
from killswitch.text import fold, printable

# Stopping these would cut a server off, or take down more than one daemon.
_SYSTEM = re.compile(
    r"(systemd-.*|(serial-|container-|console-)?getty(@.*)?|user(-runtime-dir)?@.*|sshd?(@.*)?|dbus(-broker)?"
    r"|crond?|r?syslog|polkit|chronyd?|ntpd?|networking|ifup@.*|NetworkManager|snapd|auditd|udisks2|multipathd"
    r"|unattended-upgrades|docker|containerd|kubelet|supervisord?|pm2-.*)\.service"
)
_RUNNING = {
    "systemd": re.compile(r"(?m)^[ *]*(\S+\.service) +\S+ +\S+ +(?!exited)\S"),
    "supervisor": re.compile(r"(?m)^(\S+) +(?:RUNNING|STARTING|BACKOFF)\b"),
    **dict.fromkeys(("docker", "podman"), re.compile(r"(?m)^(\w[\w.-]*)(?:,\S*)?$")),
}


class Found(NamedTuple):
    """One daemon, wherever it runs."""

    manager: str
    name: str
    user: str = ""

    def entry(self) -> Entry:
        if self.manager == "podman":
            return {"docker": {"container": self.name, "engine": "podman"}}
        return {self.manager: {"unit": self.name, "user": self.user} if self.user else self.name}


class Discovery(NamedTuple):
    """`daemons` maps each one to its servers. `failures` are whole servers, and `gaps` single managers."""

    daemons: dict[Found, list[str]]
    failures: list[str]
    gaps: list[str]

    def lines(self, inventory: Inventory) -> Iterator[str]:
        """Comments for the inventory's `daemons`."""
        taken = set(inventory.daemons)
        yield "  # Found running. To use one, remove its # and replace ROLE."
        for found, servers in self.offered.items():
            entry = {"servers": _selection(servers, inventory), "role": "ROLE", **found.entry()}
            yield f"  # {flow(_new_name(found, taken))}: {flow(entry)}"
        if system := sorted({found.name for found in self.daemons.keys() - self.offered.keys()}):
            yield f"  # Also running, as part of the system: {printable(', '.join(system))}"
        yield from (f"  # Not listed: {printable(why)}" for why in (*self.failures, *self.gaps))

    @property
    def offered(self) -> dict[Found, list[str]]:
        return {found: on for found, on in sorted(self.daemons.items()) if not _SYSTEM.fullmatch(found.name)}


async def discover(inventory: Inventory) -> Discovery:
    """Ask every server at once for what the inventory does not yet declare. Nothing is changed."""
    limit = round(inventory.timing.deadline) or 1
    body = f"{Path(__file__).with_name('discover.sh').read_text('utf-8')}\nks_limit={limit}\nks_discover"
    job = Job(body, needs=("lib/users.sh",), timeout=3 * limit)
    fleet = Fleet(inventory, len(inventory.servers))
    try:
        outcomes = await asyncio.gather(*(fleet.run(server, job) for server in inventory.servers.values()))
    finally:
        fleet.close()
    return _gather(dict(zip(inventory.servers, outcomes, strict=True)), _declared(inventory))


def _gather(outcomes: dict[str, Outcome], declared: set[tuple[Found, str]]) -> Discovery:
    daemons: dict[Found, list[str]] = defaultdict(list)
    gaps = []
    for server, outcome in outcomes.items():
        running, faults = _listings(outcome)
        gaps += [(server, fault) for fault in faults]
        for found in running:
            if (found, server) not in declared:
                daemons[found].append(server)
    for found in [found for found in daemons if not accepts_daemon(found.name, found.entry())]:
        gaps += [(server, f"{quoted(found.name)} cannot be declared") for server in daemons.pop(found)]
    failures = [(server, outcome.error) for server, outcome in outcomes.items() if outcome.error]
    return Discovery(dict(daemons), by_reason(failures), by_reason(gaps))


def _listings(outcome: Outcome) -> tuple[set[Found], list[str]]:
    running: set[Found] = set()
    faults = []
    for manager, user, status, answer in (
        event.padded(4) for event in outcome.events if event.name == "listing"
    ):
        # supervisorctl exits 3 when any program is stopped.
        if manager in _RUNNING and status in ("0", "3" if manager == "supervisor" else "0"):
            running |= {Found(manager, name, user) for name in _RUNNING[manager].findall(answer)}
        else:
            first = answer.strip().partition("\n")[0] or f"exit {status}"
            faults.append(f"{manager} did not answer ({printable(first, 200)})")
    # Where `docker` is podman under another name, both list the same containers.
    return {
        one for one in running if one.manager != "docker" or one._replace(manager="podman") not in running
    }, faults


def _declared(inventory: Inventory) -> set[tuple[Found, str]]:
    declared = set()
    for daemon in inventory.daemons.values():
        fields = daemon.manager.fields()
        found = Found(
            fields.get("engine", daemon.manager.kind), daemon.manager.identity()[0], fields.get("user", "")
        )
        declared |= {(found, server) for server in daemon.servers}
    return declared


def _selection(servers: list[str], inventory: Inventory) -> list[str]:
    """A group of exactly these servers, which the entry then follows as it grows, or else their names."""
    groups = (group for group, members in inventory.groups.items() if set(members) == set(servers))
    group = next(groups, None) if servers[1:] else None
    return [group] if group else fold(servers, ":")


def _new_name(found: Found, taken: set[str]) -> str:
    name = stem = found.name.removesuffix(".service")
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    taken.add(name)
    return name
