"""The plan of all four levels, as calls: a place, and the job that each level runs there."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from killswitch import plan
from killswitch.actions.registries import sqlite
from killswitch.actions.registries.sql import Way
from killswitch.actions.registries.tables import LOCK_SHARE
from killswitch.export.blanks import blank
from killswitch.inventory import Inventory, Registry, Server
from killswitch.model import Halt, Kind, Level, Status, Step
from killswitch.remote import Job, jobs
from killswitch.remote.script import assign
from killswitch.remote.targets import Target

LEVELS = (Level.ASSET, Level.TRADING, Level.AGENTS, Level.ALL)
_REVOKE = str(Path(__file__).with_name("revoke.sh"))


@dataclass(frozen=True, slots=True)
class Work:
    """A job, and its steps under the numbers that its events give them. Equal servers share one."""

    job: Job
    steps: tuple[tuple[str, Kind, str, bool], ...]
    """Each step's number, kind and name, and whether a gate's evidence may spare it."""


@dataclass(slots=True)
class Call:
    """One server's part of a halt, or one registry's. With no server, it runs where the script does."""

    server: Server | None
    is_registry: bool = False
    work: dict[Level, Work] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Playbook:
    """All that the script can do, and by level what it cannot."""

    calls: tuple[Call, ...]
    """The servers in the inventory's order, and then the registries."""
    beyond: dict[Level, list[Step]]
    faults: dict[Level, list[Step]]
    grace: dict[Level, float]
    """The longest that any daemon has to stop."""


def blank_halt(inventory: Inventory, level: Level) -> Halt:
    """A halt whose id, actor, reason and time are blanks. At level 1 it is of every asset."""
    signature = (blank("actor_json"), blank("reason_json"), blank("started"))
    assets = ("*",) if level is Level.ASSET else ()
    return Halt(blank("halt"), level, inventory.name, tuple(inventory.servers), assets, (), *signature)


def playbook(inventory: Inventory) -> Playbook:
    """Ask the planner about each level."""
    servers = {name: Call(server) for name, server in inventory.servers.items()}
    registries: dict[str, Call] = {}
    book = Playbook((), {}, {}, {})
    targets = {name: Target.of(daemon) for name, daemon in inventory.daemons.items()}
    placed = plan.by_server(inventory.daemons.values())
    for level in LEVELS:
        halt = blank_halt(inventory, level)
        planned = plan.make(inventory, halt)
        for part in planned.servers:
            there = tuple(targets[daemon.name] for daemon in placed.get(part.server.name, ()))
            site = jobs.Site(part.server.dir, inventory.timing, there)
            servers[part.server.name].work[level] = _halt_work(site, halt, part)
        # The script judges the assets that it is given.
        book.faults[level] = [fault for fault in planned.faults if level is not Level.ASSET]
        book.beyond[level] = [step for step in planned.actions if not _is_sqlite(inventory, step)]
        book.grace[level] = max((d.grace for part in planned.servers for d in part.daemons), default=0.0)
        for step in (step for step in planned.actions if _is_sqlite(inventory, step)):
            try:
                work = _revoke_work(inventory, inventory.registries[step.name])
            except ValueError as error:
                book.faults[level].append(replace(step, status=Status.FAILED, detail=str(error)))
                continue
            place = inventory.servers[step.server] if step.server else None
            registries.setdefault(step.name, Call(place, is_registry=True)).work[level] = work
    return replace(book, calls=(*servers.values(), *registries.values()))


def _is_sqlite(inventory: Inventory, step: Step) -> bool:
    return step.kind is Kind.REGISTRY and bool(inventory.registries[step.name].sqlite)


def _halt_work(site: jobs.Site, halt: Halt, part: plan.ServerPlan) -> Work:
    known = {target.name: target for target in site.daemons}
    targets = [*(known[daemon.name] for daemon in part.daemons), *map(Target.of, part.env_files)]
    job = jobs.halt_job(site, halt, blank("record"), targets, part.gated, ())
    if halt.level is Level.ASSET:
        job = replace(job, body=f"{assign(ks_left_out=blank('left_out'))}\n{job.body}")
    steps = (
        (str(number), target.kind, target.name, target.kind is Kind.DAEMON and target.name in part.gated)
        for number, target in enumerate(targets)
    )
    return Work(job, (("record", Kind.RECORD, "record", False), *steps))


def _revoke_work(inventory: Inventory, registry: Registry) -> Work:
    ways = dict(_ways(inventory, registry))
    lines = [f"ks_way_{name}() {{\n{job.body}\n}}" for name, job in ways.items()]
    lines += [assign(ks_database=sqlite.location(registry, inventory)), "ks_revoke"]
    job = replace(ways["01"], body="\n".join(lines), needs=(*ways["01"].needs, _REVOKE))
    return Work(job, (("0", Kind.REGISTRY, registry.name, False),))


def _ways(inventory: Inventory, registry: Registry) -> Iterator[tuple[str, Job]]:
    sql, deadline = sqlite.SqliteSql(registry, inventory), inventory.timing.deadline
    path, prelude = sqlite.location(registry, inventory), sql.prelude(deadline * LOCK_SHARE)
    for hex_only in (False, True):
        for save in (True, False):
            script = [*prelude, *sql.revoke(Way(blank("halt"), save=save, hex_only=hex_only))]
            yield f"{hex_only:d}{save:d}", sqlite.script_job(path, script, deadline)
