"""What is halted, and whether it really is."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace

from killswitch import plan
from killswitch.inventory import Server
from killswitch.model import DaemonStatus, FleetStatus, Halt, Kind, Level, State, Status, Step
from killswitch.plan import RECORD, ServerPlan
from killswitch.remote import Outcome, jobs
from killswitch.remote.folder import Folder
from killswitch.remote.targets import Target, owner
from killswitch.switch import tokens, undoing
from killswitch.switch.context import Context
from killswitch.switch.reading import Reading, read_fleet
from killswitch.switch.verdicts import excuse
from killswitch.text import printable

Wanted = Sequence[tuple[Halt, ServerPlan]]


async def status(context: Context, only: Sequence[str]) -> FleetStatus:
    """Ask the servers and the registries."""
    inventory = context.inventory
    scope = plan.select(inventory, only)
    env_files = plan.by_server(inventory.env_files)

    def targets(server: Server) -> list[Target]:
        return [*context.site(server).daemons, *map(Target.of, env_files.get(server.name, []))]

    gated = [name for name, daemon in inventory.daemons.items() if daemon.gated]
    reading, counted = await asyncio.gather(
        read_fleet(context, scope.servers, targets, gated), tokens.census(context, scope.registries)
    )
    chosen = set(scope.names)
    halts = [
        h for h in reading.view.active if not (only and chosen.isdisjoint(plan.scope_of(inventory, h).names))
    ]
    wanted = _wanted(context, [reading.view.confined(halt) if not halt.inventory else halt for halt in halts])
    servers = [inventory.servers[name] for name in scope.servers]
    reports = await asyncio.gather(
        *(_look(context, reading, s, targets(s), wanted.get(s.name, [])) for s in servers)
    )
    revoked = tokens.revoked_by(context, halts)
    tokens.warn_if_revoked(
        context, {name: n for name, n in counted.items() if name not in revoked}, Level.NONE
    )
    problems = [*_silent(context, reading, wanted), *(step for _, steps in reports for step in steps)]
    for name, found in counted.items():
        if name in revoked and (found is None or found.live):
            state, why = (Status.FAILED, "tokens are live") if found else (Status.UNKNOWN, "cannot be read")
            problems.append(Step(Kind.REGISTRY, name, inventory.registries[name].server, state, detail=why))
    return FleetStatus(
        inventory.name,
        max((halt.level for halt in halts), default=Level.NONE),
        tuple(dict.fromkeys(asset for halt in halts for asset in halt.assets)),
        tuple(halts),
        tuple(daemon for daemons, _ in reports for daemon in daemons),
        tuple(problems),
        tuple(_unfinished(context, reading, scope)),
    )


def _wanted(context: Context, halts: Sequence[Halt]) -> dict[str, list[tuple[Halt, ServerPlan]]]:
    wanted: dict[str, list[tuple[Halt, ServerPlan]]] = {}
    for halt in halts:
        for server in plan.make(context.inventory, halt).servers:
            wanted.setdefault(server.server.name, []).append((halt, server))
    return wanted


def _silent(
    context: Context, reading: Reading, wanted: dict[str, list[tuple[Halt, ServerPlan]]]
) -> Iterator[Step]:
    """A server that cannot be read is a problem when a halt covers it, or when none can be read."""
    for step in reading.problems:
        if step.server in wanted or step.server in reading.folders or not reading.folders:
            yield step
        else:
            context.warn(f"cannot tell whether {step.server} holds a halt: {step.detail}")


async def _look(
    context: Context, reading: Reading, server: Server, targets: Sequence[Target], wanted: Wanted
) -> tuple[list[DaemonStatus], list[Step]]:
    folder = reading.folders.get(server.name)
    seen = _states(server, targets, reading.outcomes[server.name])
    if folder and (removed := _held_but_removed(context, folder, targets, wanted)):
        job = jobs.survey_job(context.site(server), removed, (), ())
        outcome = await context.fleet.run(server, job)
        seen += [(target, replace(found, halted=True)) for target, found in _states(server, removed, outcome)]
    daemons = [_judge(server, found, wanted, folder) for target, found in seen if target.kind is Kind.DAEMON]
    if folder is None:
        return daemons, []
    for halt in folder.others:
        context.warn(
            f"{server.name} also holds a {halt.level.title} of the inventory {halt.inventory or '?'}"
        )
    locked = {file.path for _, one in wanted for file in one.env_files}
    steps = [
        Step(Kind.ENV_FILE, found.name, server.name, Status.FAILED, detail=found.detail or "is not locked")
        for target, found in seen
        if target.kind is Kind.ENV_FILE and found.name in locked and found.state is not State.STOPPED
    ]
    if lacking := [halt.id for halt, _ in wanted if not _is_covered(halt, folder)]:
        detail = f"has no record of {', '.join(lacking)}, so its gates are open; halt again"
        steps.append(Step(Kind.RECORD, RECORD, server.name, Status.FAILED, detail=detail))
    return daemons, [excuse(step, server) for step in steps]


def _is_covered(halt: Halt, folder: Folder) -> bool:
    """A retry has a new id, and does for the try that missed this server."""
    here = folder.halts.values()
    if halt.id in folder.halts or any(one.level >= max(halt.level, Level.TRADING) for one in here):
        return True
    return halt.level is Level.ASSET and set(halt.assets) <= {asset for one in here for asset in one.assets}


def _held_but_removed(
    context: Context, folder: Folder, targets: Sequence[Target], wanted: Wanted
) -> list[Target]:
    """Daemons that an active halt holds, but that the inventory no longer has."""
    ids, keys, mine = {halt.id for halt, _ in wanted}, {t.key for t in targets}, owner(context.inventory.name)
    held = (note.target for note in folder.notes.values() if note.halt_id in ids and note.owner == mine)
    return list({t.key: t for t in held if t and t.kind is Kind.DAEMON and t.key not in keys}.values())


def _states(server: Server, targets: Sequence[Target], outcome: Outcome) -> list[tuple[Target, DaemonStatus]]:
    said = {event.padded(1)[0]: event.padded(5)[1:] for event in outcome.events if event.name == "state"}
    found = []
    for number, target in enumerate(targets):
        word, held, evidence, why = said.get(str(number), ("", "", "", outcome.error))
        state = State(word) if word in (State.RUNNING, State.STOPPED) else State.UNKNOWN
        seen = DaemonStatus(target.name, server.name, state, target.role, held=held == "1")
        found.append((target, replace(seen, spared=evidence == "1", detail=printable(why))))
    return found


def _judge(server: Server, seen: DaemonStatus, wanted: Wanted, folder: Folder | None) -> DaemonStatus:
    halts = [(halt, one) for halt, one in wanted if any(daemon.name == seen.name for daemon in one.daemons)]
    gate_suffices = bool(halts) and all(
        seen.name in one.gated and folder and _is_covered(halt, folder) for halt, one in halts
    )
    return replace(
        seen,
        halted=seen.halted or bool(halts),
        spared=seen.spared and gate_suffices,
        excused=bool(server.retired) and seen.state is State.UNKNOWN,
    )


def _unfinished(context: Context, reading: Reading, scope: plan.Scope) -> Iterator[Step]:
    for name in scope.servers:
        folder, steps = reading.folders.get(name), []
        record = Step(Kind.RECORD, RECORD, name, Status.FAILED, detail="a resume missed this server")
        if folder:
            left = undoing.leftovers(context.inventory.name, folder, reading.view.released)
            chores = undoing.chores(context, name, folder, left, ())
            steps += [record] if left & set(folder.halts) else []
            steps += [
                replace(s, status=Status.FAILED, detail="not yet undone")
                for s in undoing.steps(name, chores.undos)
            ]
            steps += chores.faults
        elif name in reading.owed.servers:
            steps.append(record)
        yield from (excuse(step, context.inventory.servers[name]) for step in steps)
    for name in (name for name in scope.hooks if name in reading.owed.hooks):
        yield Step(Kind.HOOK, name, None, Status.FAILED, detail="not yet undone")
