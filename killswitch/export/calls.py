"""The plan of all four levels as calls (a place, and the job of each level there), and as rows for awk."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from killswitch import plan
from killswitch.actions.registries import sqlite
from killswitch.actions.registries.sql import RevokeOptions
from killswitch.actions.registries.stores import LOCK_SHARE
from killswitch.inventory import Inventory, Registry, Server
from killswitch.model import Halt, Kind, Level, Role, Status, Step
from killswitch.remote import Job, jobs, quote
from killswitch.remote.request import Request, digest
from killswitch.remote.script import assign, blank, fill
from killswitch.remote.site import Site
from killswitch.remote.targets import Target

LEVELS = (Level.ASSET, Level.TRADING, Level.AGENTS, Level.ALL)
_REVOKE = str(Path(__file__).with_name("revoke.sh"))
Row = tuple[object, ...]
_ESCAPES = str.maketrans({"%": "%25", "\n": "%0A", "\t": "%09"})
_CASED_BELOW = 0x20000
_BEYOND = {
    Kind.VENUE: ("venues", "cancel the open orders at"),
    Kind.SOURCE: ("sources", "halt any new servers of the source"),
    Kind.HOOK: ("hooks", "run the hook"),
    Kind.REGISTRY: ("tokens", "revoke the tokens in"),
}


def word(text: str) -> str:
    """One shell word for the text, with each blank filled from the script's `kx_` variable.

    The value lands inside the text's own quotes as it is, so it must never hold a single quote.
    """
    return fill(quote(text), "kx_")


@dataclass(frozen=True, slots=True)
class PlannedJob:
    """A job, and its steps under the numbers that its events give them. Equal servers share one."""

    job: Job
    steps: tuple[tuple[str, Kind, str, bool], ...]
    """Each step's number, kind and name, and whether a gate's evidence may spare it."""
    installed: bool = False


@dataclass(slots=True)
class ScriptCall:
    """One server's part of a halt, or one registry's. With no server, it runs where the script does."""

    server: Server | None
    is_registry: bool = False
    work: dict[Level, PlannedJob] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ScriptPlan:
    """All that the script can do, and by level what it cannot."""

    calls: tuple[ScriptCall, ...]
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


def script_plan(inventory: Inventory) -> ScriptPlan:
    """Ask the planner about each level."""
    servers = {name: ScriptCall(server) for name, server in inventory.servers.items()}
    registries: dict[str, ScriptCall] = {}
    whole = ScriptPlan((), {}, {}, {})
    targets = {name: Target.of(daemon) for name, daemon in inventory.daemons.items()}
    placed, env_files = plan.by_server(inventory.daemons.values()), plan.by_server(inventory.env_files)
    for level in LEVELS:
        halt = blank_halt(inventory, level)
        planned = plan.make(inventory, halt)
        for part in planned.servers:
            there = tuple(targets[daemon.name] for daemon in placed.get(part.server.name, ()))
            site = Site.of(inventory, part.server, there, env_files.get(part.server.name, ()))
            servers[part.server.name].work[level] = _halt_work(site, halt, part)
        # The script judges the assets that it is given.
        whole.faults[level] = [fault for fault in planned.faults if level is not Level.ASSET]
        whole.beyond[level] = [step for step in planned.actions if not _is_sqlite(inventory, step)]
        whole.grace[level] = max((d.grace for part in planned.servers for d in part.daemons), default=0.0)
        for step in (step for step in planned.actions if _is_sqlite(inventory, step)):
            try:
                work = _revoke_work(inventory, inventory.registries[step.name])
            except ValueError as error:
                whole.faults[level].append(replace(step, status=Status.FAILED, detail=str(error)))
                continue
            place = inventory.servers[step.server] if step.server else None
            registries.setdefault(step.name, ScriptCall(place, is_registry=True)).work[level] = work
    return replace(whole, calls=(*servers.values(), *registries.values()))


def _is_sqlite(inventory: Inventory, step: Step) -> bool:
    return step.kind is Kind.REGISTRY and bool(inventory.registries[step.name].sqlite)


def _halt_work(site: Site, halt: Halt, part: plan.ServerPlan) -> PlannedJob:
    known = {target.name: target for target in site.daemons}
    targets = [*(known[daemon.name] for daemon in part.daemons), *map(Target.of, part.env_files)]
    job = jobs.halt_job(site, halt, blank("record"), targets, part.gated, (), blank("now"))
    if halt.level is Level.ASSET:
        assert job.request
        request = replace(job.request, fields=(*job.request.fields, ("skip", blank("left_out"))))
        job = replace(job, body=f"{assign(ks_left_out=blank('left_out'))}\n{job.body}", request=request)
    steps = (
        (str(number), target.kind, target.name, target.kind is Kind.DAEMON and target.name in part.gated)
        for number, target in enumerate(targets)
    )
    return PlannedJob(job, (("record", Kind.RECORD, "record", False), *steps), part.server.installed)


def _revoke_work(inventory: Inventory, registry: Registry) -> PlannedJob:
    installed = bool(registry.server and inventory.servers[registry.server].installed)
    return PlannedJob(
        revoke_job(inventory, registry), (("0", Kind.REGISTRY, registry.name, False),), installed
    )


def revoke_job(inventory: Inventory, registry: Registry) -> Job:
    """Revokes a SQLite registry and gives its own verdict. Raises ValueError for a bad `where`."""
    ways = dict(_ways(inventory, registry))
    lines = [f"ks_way_{name}() {{\n{job.body}\n}}" for name, job in ways.items()]
    lines += [assign(ks_database=sqlite.location(registry, inventory)), "ks_revoke"]
    request = Request.of("registry", registry=digest(registry), act="alone", halt=blank("halt"))
    return replace(ways["01"], body="\n".join(lines), needs=(*ways["01"].needs, _REVOKE), request=request)


def _ways(inventory: Inventory, registry: Registry) -> Iterator[tuple[str, Job]]:
    sql, deadline = sqlite.SqliteSql(registry, inventory), inventory.timing.deadline
    path, prelude = sqlite.location(registry, inventory), sql.prelude(deadline * LOCK_SHARE)
    for hex_only in (False, True):
        for save in (True, False):
            script = [*prelude, *sql.revoke(RevokeOptions(blank("halt"), save=save, hex_only=hex_only))]
            yield f"{hex_only:d}{save:d}", sqlite.script_job(path, script, registry.timeout or deadline)


def table(inventory: Inventory, whole: ScriptPlan, jobs: Mapping[PlannedJob, int]) -> str:
    """Every row."""
    rows = [
        ("inventory", inventory.name, inventory.path, os.uname().nodename),
        *_assets(inventory),
        *(_call(number, call, jobs) for number, call in enumerate(whole.calls)),
        *(("step", job, *step[:3], _flag(step[3])) for work, job in jobs.items() for step in work.steps),
        *(("fault", int(level), s.name, s.detail) for level in LEVELS for s in whole.faults[level]),
        *(("undone", int(level), *row) for level in LEVELS for row in _undone(inventory, whole, level)),
    ]
    return lines(rows)


def lines(rows: Iterable[Row]) -> str:
    """Rows as text."""
    return "".join("\t".join(str(cell).translate(_ESCAPES) for cell in row) + "\n" for row in rows)


def alphabet(names: Iterable[str]) -> Iterator[Row]:
    """What awk must know of Unicode to compare any text with these names as Python would.

    A letter whose folded form shares nothing with them can only match a star, folded or not.
    """
    used = {letter for name in names for letter in name.casefold()}
    yield from (("fold", *pair) for pair in _folds() if used.intersection(pair[1]))
    yield ("spaces", *(code for code in range(1, 0x3001) if chr(code).isspace()))


def locality(call: ScriptCall) -> str:
    """`local` was settled for the exporting machine. Anywhere else it would halt the wrong one."""
    return "always" if not call.server else "exported" if call.server.local else ""


@functools.cache
def _folds() -> list[tuple[str, str]]:
    letters = map(chr, range(_CASED_BELOW))
    return [(letter, letter.casefold()) for letter in letters if letter.casefold() != letter]


def _assets(inventory: Inventory) -> Iterator[Row]:
    known, any_asset = plan.known_assets(inventory)
    yield from alphabet(known)
    yield from (("known", name.casefold(), name) for name in dict.fromkeys(known))
    if any_asset:
        yield ("open",)
    for daemon in inventory.daemons.values():
        if daemon.role is Role.TRADING:
            yield ("trader", daemon.name)
            yield from (("trades", asset.casefold()) for asset in daemon.assets or ())


def _call(number: int, call: ScriptCall, jobs: Mapping[PlannedJob, int]) -> Row:
    server = call.server
    retired = server.retired if server and server.retired and not call.is_registry else ""
    fenced = _flag(bool(server and server.fence))
    numbers = (jobs[call.work[level]] if level in call.work else "" for level in LEVELS)
    return (
        "call",
        number,
        server.name if server else "this machine",
        retired,
        fenced,
        locality(call),
        *numbers,
    )


def _undone(inventory: Inventory, whole: ScriptPlan, level: Level) -> Iterator[tuple[str, str]]:
    for step in whole.beyond[level]:
        what, act = _BEYOND[step.kind]
        yield what, f"{act} {step.name}"
    # As in the command, a notice that is not sent does not fail the halt.
    if due := [name for name, notifier in inventory.notify.items() if notifier.level <= level]:
        yield "", f"send the notices ({', '.join(due)}); tell the team yourself"


def _flag(value: bool) -> str:
    return "1" if value else ""
