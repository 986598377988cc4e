"""What a resume will do, drawn up from a reading of the fleet. Nothing here changes a server."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from killswitch import plan
from killswitch.assets import overlap
from killswitch.model import Halt, Level, UsageError
from killswitch.plan import ServerPlan
from killswitch.remote import records
from killswitch.remote.folder import Folder, Note
from killswitch.remote.targets import Target, owner
from killswitch.switch import hookups, rules, tokens, undoing
from killswitch.switch.context import Context
from killswitch.switch.lowering import Lowering, Wish, lower, unnamed_assets
from killswitch.switch.reading import Reading, read_fleet
from killswitch.switch.releasing import Release
from killswitch.switch.stopping import Order
from killswitch.text import fold

Remaining = Sequence[tuple[Order, ServerPlan]]


@dataclass(frozen=True, slots=True)
class Agenda:
    """Everything that one resume does."""

    wish: Wish
    scope: plan.Scope
    reading: Reading
    lowering: Lowering
    level: Level
    """The highest record, which decides whether the PIN is due."""
    releases: Sequence[Release]
    registries: Sequence[str]
    """Those whose tokens to restore."""
    hooks: dict[str, Halt]
    """Those to undo, each with the halt that ran it."""
    warnings: tuple[str, ...]


async def draw_up(context: Context, wish: Wish) -> Agenda:
    """Read the fleet and the registries. Raises UsageError for a name that would quietly do nothing."""
    inventory = context.inventory
    scope = plan.select(inventory, wish.only)
    reading, counted = await asyncio.gather(
        read_fleet(context, list(inventory.servers), settled=True),
        tokens.census(context, () if wish.restore_tokens else scope.registries),
    )
    _check_leave_down(context, reading, wish)
    lowering = lower(inventory, reading.view, wish)
    stale = (halt for folder in reading.folders.values() for halt in folder.halts.values())
    level = rules.highest([*reading.view.active, *stale])
    releases = list(_releases(context, reading, lowering, wish, set(scope.servers)))
    asked = scope.registries if wish.restore_tokens else ()
    staying = tokens.revoked_by(context, lowering.remaining)
    warnings = (
        *_check_assets(context, reading, wish),
        *_assets_left_halted(context, lowering, wish, set(scope.names)),
        *_no_longer_declared(context, lowering, releases),
        *(f"tokens in {name} stay revoked while a halt covers them" for name in asked if name in staying),
        *tokens.still_revoked(context, counted, level),
    )
    registries = [name for name in asked if name not in staying]
    hooks = hookups.due(inventory, lowering, reading.owed.hooks, scope)
    return Agenda(wish, scope, reading, lowering, level, releases, registries, hooks, warnings)


def _releases(
    context: Context, reading: Reading, lowering: Lowering, wish: Wish, chosen: set[str]
) -> Iterator[Release]:
    """A server outside `--only` swaps its record for the replacement, and undoes nothing."""
    inventory, going = context.inventory, {halt.id for halt in lowering.released}
    covered = rules.ids_by_server(
        replace(halt, servers=plan.scope_of(inventory, halt).servers)
        for halt in reading.view.active
        if halt.id in going
    )
    remaining = _remaining(context, lowering)
    for name, folder in reading.folders.items():
        ids = {*covered.get(name, ()), *(undoing.traces(inventory.name, folder) & going)}
        if name in chosen or ids:
            left = undoing.leftovers(inventory.name, folder, reading.view.released)
            owed = reading.owed.servers.get(name, ())
            ids |= set(filter(wish.allows, (*left, *owed)))
            orders = remaining.get(name, ())
            chores = (
                _chores(context, name, folder, ids, orders, wish)
                if name in chosen
                else undoing.Chores((), ())
            )
            if chores.undos or chores.faults or ids & going or ids & {*folder.halts, *owed}:
                yield Release(inventory.servers[name], tuple(sorted(ids)), chores, tuple(orders))


def _remaining(context: Context, lowering: Lowering) -> dict[str, list[tuple[Order, ServerPlan]]]:
    """What to apply on each server first. A record that cannot be read says nothing of what to stop."""
    remaining: dict[str, list[tuple[Order, ServerPlan]]] = {}
    for halt in (halt for halt in lowering.remaining if halt.inventory):
        # A confined halt goes only to servers that have its record, so the record is not rewritten.
        order = Order(halt, records.encode(halt))
        for server in context.layout.servers(halt):
            remaining.setdefault(server.server.name, []).append((order, server))
    return remaining


def _chores(
    context: Context, name: str, folder: Folder, ids: set[str], remaining: Remaining, wish: Wish
) -> undoing.Chores:
    holds = {note.file_name: note for note in _holds(context, remaining)}
    afterwards = replace(folder, notes={**folder.notes, **holds})
    standing = [order.halt for order, _ in remaining]
    return undoing.chores(context, name, afterwards, ids, standing, wish.leave_down)


def _holds(context: Context, remaining: Remaining) -> Iterator[Note]:
    """The notes that the remaining halts are about to write. A gated daemon's is up to the server."""
    for order, server in remaining:
        daemons = [context.targets[d.name] for d in server.daemons if d.name not in server.gated]
        for target in (*daemons, *map(Target.of, server.env_files)):
            yield Note(target.key, order.halt.id, owner(order.halt.inventory), target)


def _check_leave_down(context: Context, reading: Reading, wish: Wish) -> None:
    """A misspelt name would start the very daemon that was to stay down."""
    noted = (note.target for folder in reading.folders.values() for note in folder.notes.values())
    known = dict.fromkeys([*context.inventory.daemons, *(target.name for target in noted if target)])
    for name in (name for name in wish.leave_down if name not in known):
        near = plan.nearest(name, known)
        remedy = f"did you mean {near!r}?" if near else "`killswitch resume --dry-run` lists them"
        raise UsageError(f"--leave-down {name!r} is no daemon; {remedy}")


def _check_assets(context: Context, reading: Reading, wish: Wish) -> Iterator[str]:
    """An asset that no halt names would be released by doing nothing, and look resumed.

    That is only a warning if a server is silent or a resume is unfinished: this may be its second try.
    """
    halted = ", ".join(dict.fromkeys(asset for halt in reading.view.active for asset in halt.assets))
    remedy = f"the halted ones are {halted}" if halted else "no asset halt is active"
    for asset in unnamed_assets(reading.view.active, wish):
        message = f"no halt names the asset {asset}; {remedy}"
        if not _may_be_unfinished(context, reading):
            raise UsageError(message)
        yield message


def _may_be_unfinished(context: Context, reading: Reading) -> bool:
    name, released = context.inventory.name, reading.view.released
    return (
        bool(reading.owed.hooks)
        or not all(problem.ok for problem in reading.problems)
        or any(
            server in reading.owed.servers or undoing.leftovers(name, folder, released)
            for server, folder in reading.folders.items()
        )
    )


def _assets_left_halted(context: Context, lowering: Lowering, wish: Wish, chosen: set[str]) -> Iterator[str]:
    for asset in wish.assets:
        for halt in lowering.remaining:
            wider = [one for one in halt.assets if overlap(one, asset)]
            if (wider or not halt.assets) and chosen.intersection(
                plan.scope_of(context.inventory, halt).names
            ):
                yield f"{asset} stays halted by the {' of '.join([halt.level.title, *wider[:1]])}"


def _no_longer_declared(context: Context, lowering: Lowering, releases: Sequence[Release]) -> Iterator[str]:
    known = context.inventory.servers
    if lost := [name for halt in lowering.released for name in halt.servers if name not in known]:
        yield f"not in the inventory now, so not resumed by that name: {', '.join(fold(lost))}"
    if waiting := [name for release in releases for name in release.chores.waiting]:
        yield f"not in the inventory now, so left to a later resume: {', '.join(fold(waiting))}"
