"""Runs a resume: hold what remains, restore tokens, release each server, undo the hooks."""

import asyncio
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from killswitch import plan
from killswitch.journal import Journal
from killswitch.model import Halt, Kind, Level, Status, Step
from killswitch.plan import ServerPlan
from killswitch.remote import records
from killswitch.remote.folder import Note
from killswitch.remote.targets import Target, owner
from killswitch.switch import hookups, kept, lowering, releasing, rules, tokens, undoing
from killswitch.switch.board import Board
from killswitch.switch.context import Context, contained
from killswitch.switch.lowering import Wish
from killswitch.switch.reading import Reading
from killswitch.switch.releasing import Release
from killswitch.switch.stopping import Order
from killswitch.text import fold

_INTERRUPTED = "interrupted before it reported; resume again to finish"


class Resuming:
    """One resume, planned from a reading of the fleet."""

    def __init__(self, context: Context, reading: Reading, wish: Wish, board: Board) -> None:
        self._context, self._reading, self._wish, self._board = context, reading, wish, board
        inventory = context.inventory
        self._scope = plan.select(inventory, wish.only)
        self._chosen = set(self._scope.servers)
        self._lowering = lowering.lower(inventory, reading.view, wish)
        self._remaining = [self._orders(halt) for halt in self._lowering.remaining if halt.inventory]
        self._releases = [release for name in reading.folders if (release := self._release(name))]
        self._hooks = hookups.due(inventory, self._lowering, reading.owed.hooks, self._scope)
        self._registries = tokens.restorable(
            context, self._lowering.remaining, self._scope, wish.restore_tokens
        )
        self._verified: set[str] = set()
        self._undone: set[tuple[str, str]] = set()
        self._gone: set[str] = set()
        self._replaced = False
        if not self._releases:
            lowering.check_assets(reading.view.active, wish)

    @property
    def level(self) -> Level:
        """The highest record, which decides whether the PIN is due."""
        stale = (halt for folder in self._reading.folders.values() for halt in folder.halts.values())
        return rules.highest([*self._reading.view.active, *stale])

    @property
    def ids(self) -> tuple[str, ...]:
        """Every id that it releases somewhere."""
        everywhere = (halt_id for release in self._releases for halt_id in release.ids)
        return tuple(sorted({*(halt.id for halt in self._lowering.released), *everywhere}))

    @property
    def active_level(self) -> Level:
        """The level that stands now."""
        standing = [halt for halt in self._reading.view.active if halt.id not in self._gone]
        return rules.highest([*standing, *(self._lowering.replacements if self._replaced else ())])

    def plan(self) -> None:
        """Put every step on the board, and those that already cannot succeed with their verdicts."""
        for release in self._releases:
            if release.server.name in self._chosen:
                self._board.expect([*release.steps(), *release.chores.faults])
        for problem in self._reading.problems:
            # A folder that was read has a record step of its own.
            named = (
                replace(problem, name="state folder") if problem.server in self._reading.folders else problem
            )
            self._report(named)
        self._board.expect(
            [*self._registries, *(Step(Kind.HOOK, name, None, Status.PLANNED) for name in self._hooks)]
        )
        known = self._context.inventory.servers
        if lost := {name for halt in self._lowering.released for name in halt.servers if name not in known}:
            self._context.warn(
                f"not in the inventory now, so not resumed by that name: {', '.join(fold(lost))}"
            )

    async def run(self) -> None:
        """Leave a verdict on the board for every step."""
        try:
            await self._context.unless_interrupted(self._run())
        finally:
            self._board.close(_INTERRUPTED)
        await self._context.ask_journal(self._settle_journal, None)

    async def _run(self) -> None:
        context = self._context
        await context.ask_journal(self._journal_the_intent, None)
        self._replaced = True
        failures = await asyncio.gather(*(releasing.hold_the_rest(context, r) for r in self._releases))
        await asyncio.gather(*(self._restore(step) for step in self._registries))
        await asyncio.gather(*map(self._release_server, self._releases, failures))
        self._gone = {halt.id for halt in self._lowering.released if self._is_gone(halt)}
        await asyncio.gather(*map(self._undo_hook, self._hooks))

    async def _restore(self, step: Step) -> None:
        known = {halt.id for halt in (*self._reading.view.active, *self._lowering.replacements)}
        work = functools.partial(tokens.restore, self._context, step.name, [*self._reading.folders], known)
        self._board.put(await contained(step, work))

    async def _release_server(self, release: Release, failures: Sequence[Step]) -> None:
        name = release.server.name
        if failures:
            step = releasing.not_released(release, failures)
            for planned in release.steps():
                self._report(replace(step, kind=planned.kind, name=planned.name))
            return
        board = Board(self._report)
        undone = await releasing.release_server(self._context, release, self._wish.signed, board)
        self._undone |= {(name, file) for file in undone}
        if board.get(release.steps()[0]).status in (Status.DONE, Status.ALREADY):
            self._verified.add(name)

    async def _undo_hook(self, name: str) -> None:
        step, halt = Step(Kind.HOOK, name, None, Status.PLANNED), self._hooks[name]
        if any(one.id == halt.id and one.id not in self._gone for one in self._lowering.released):
            self._board.put(replace(step, status=Status.FAILED, detail="not undone: the halt still stands"))
            return
        ran = replace(halt, actor=self._wish.signed.actor, reason=self._wish.signed.reason)
        work = functools.partial(hookups.undo, self._context.inventory, name, ran, self._lowering.remaining)
        self._board.put(await contained(step, work))

    def _report(self, step: Step) -> None:
        """A server outside `--only` stays halted whatever happens there, so it cannot fail the resume."""
        if step.server in self._chosen:
            self._board.put(replace(step, elapsed=0.0))
        elif not step.ok and step.kind is Kind.RECORD:
            self._context.warn(f"{step.server} keeps its earlier halt: {step.detail}")

    def _orders(self, halt: Halt) -> tuple[Order, dict[str, ServerPlan]]:
        # A confined halt goes only to servers that have its record, so the record is not rewritten.
        plans = plan.make(self._context.inventory, halt).servers
        return Order(halt, records.encode(halt)), {server.server.name: server for server in plans}

    def _release(self, name: str) -> Release | None:
        context, reading, wish = self._context, self._reading, self._wish
        folder = reading.folders[name]
        ids = {halt.id for halt in self._lowering.released}
        left = undoing.leftovers(context.inventory.name, folder, reading.view.released)
        owed = set(reading.owed.servers.get(name, ()))
        if name in self._chosen or ids:
            ids |= {halt_id for halt_id in left | owed if wish.allows(halt_id)}
        remaining = tuple((order, plans[name]) for order, plans in self._remaining if name in plans)
        staying = replace(folder, notes={**folder.notes, **{n.file_name: n for n in self._holds(remaining)}})
        chores = undoing.chores(context, name, staying, ids, wish.leave_down)
        if name not in self._chosen:
            chores = undoing.Chores((), ())
        busy = self._lowering.released or chores.undos or chores.faults or ids & {*folder.halts, *owed}
        return (
            Release(context.inventory.servers[name], tuple(sorted(ids)), chores, remaining) if busy else None
        )

    def _holds(self, remaining: Sequence[tuple[Order, ServerPlan]]) -> Iterator[Note]:
        """The notes that the remaining halts are about to write. A gated daemon's is up to the server."""
        for order, server in remaining:
            daemons = [self._context.targets[d.name] for d in server.daemons if d.name not in server.gated]
            for target in (*daemons, *map(Target.of, server.env_files)):
                yield Note(target.key, order.halt.id, owner(order.halt.inventory), target)

    def _is_gone(self, halt: Halt) -> bool:
        """A halt that no server has released still stands."""
        servers = [
            self._context.inventory.servers[n] for n in plan.scope_of(self._context.inventory, halt).servers
        ]
        return any(server.name in self._verified for server in servers) or all(s.retired for s in servers)

    def _journal_the_intent(self, journal: Journal) -> None:
        for halt in self._lowering.replacements:
            journal.add(halt)
        if self._hooks:
            kept.Owed(self._reading.owed.servers, {**self._reading.owed.hooks, **self._hooks}).write(journal)

    def _settle_journal(self, journal: Journal) -> None:
        inventory, owed = self._context.inventory, self._reading.owed
        journal.release(self._gone)
        kept.drop_notes(journal, self._undone)
        servers = {name: set(ids) for name, ids in owed.servers.items()}
        for halt in (halt for halt in self._lowering.released if halt.id in self._gone):
            for name in plan.scope_of(inventory, halt).servers:
                servers.setdefault(name, set()).add(halt.id)
        for release in (release for release in self._releases if release.server.name in self._verified):
            servers.get(release.server.name, set()).difference_update(release.ids)
        missed = {name: sorted(ids) for name, ids in servers.items() if ids and name in inventory.servers}
        undone = {step.name for step in self._board.steps if step.kind is Kind.HOOK and step.ok}
        hooks = {name: halt for name, halt in {**owed.hooks, **self._hooks}.items() if name not in undone}
        kept.Owed(missed, {name: halt for name, halt in hooks.items() if name in inventory.hooks}).write(
            journal
        )
