"""Runs a resume: hold what remains, restore tokens, release each server, undo the hooks."""

import asyncio
import functools
from collections.abc import Container, Sequence
from dataclasses import replace

from killswitch import plan
from killswitch.journal import Journal
from killswitch.model import Halt, Kind, Level, Status, Step
from killswitch.switch import hookups, kept, releasing, rules, tokens
from killswitch.switch.agenda import Agenda
from killswitch.switch.board import Board
from killswitch.switch.context import Context, contained
from killswitch.switch.reading import read_fleet, warn_of_others
from killswitch.switch.releasing import Release
from killswitch.switch.verdicts import OVERTAKEN

_INTERRUPTED = "interrupted before it reported; resume again to finish"
_STANDS = "the halt still stands"


class Resuming:
    """One resume, from its agenda to its last verdict."""

    def __init__(self, context: Context, agenda: Agenda, board: Board) -> None:
        self._context, self.agenda, self._board = context, agenda, board
        self._chosen = set(agenda.scope.servers)
        self._verified: set[str] = set()
        """The servers that have removed their records."""
        self._undone: set[tuple[str, str]] = set()
        self._known = {halt.id for halt in (*agenda.reading.view.active, *agenda.lowering.replacements)}
        self._newer: dict[str, Halt] = {}
        """Halts that were made after the fleet was read."""
        self._began = False

    @property
    def ids(self) -> tuple[str, ...]:
        """Every id that it has released somewhere, or before it runs, that it would."""
        halts, releases = self.agenda.lowering.released, self.agenda.releases
        if self._began:
            halts, releases = self._gone(), [one for one in releases if one.server.name in self._verified]
        return tuple(sorted({halt.id for halt in halts}.union(*(release.ids for release in releases))))

    @property
    def active_level(self) -> Level:
        """The level that stands now."""
        if not self._began:
            return self.agenda.reading.view.level
        gone = {halt.id for halt in self._gone()}
        standing = [halt for halt in self.agenda.reading.view.active if halt.id not in gone]
        return rules.highest([*standing, *self.agenda.lowering.replacements, *self._newer.values()])

    def plan(self) -> None:
        """Put every step on the board, and those that already cannot succeed with their verdicts."""
        agenda, folders = self.agenda, self.agenda.reading.folders
        for release in agenda.releases:
            if release.server.name in self._chosen:
                self._board.expect([*release.steps(), *release.chores.faults])
        for problem in agenda.reading.problems:
            # A folder that was read has a record step of its own.
            self._report(replace(problem, name="state folder") if problem.server in folders else problem)
        self._board.expect([*map(self._registry_step, agenda.registries), *map(_hook_step, agenda.hooks)])
        warn_of_others(
            self._context, {name: folders[name] for name in agenda.scope.servers if name in folders}
        )
        for warning in agenda.warnings:
            self._context.warn(warning)

    async def run(self) -> None:
        """Leave a verdict on the board for every step."""
        await self._context.ask_journal(self._journal_the_intent, None)
        self._began = True
        try:
            await self._context.unless_interrupted(self._run())
        finally:
            self._board.close(_INTERRUPTED)
        await self._context.ask_journal(self._settle_journal, None)

    async def _run(self) -> None:
        releases, hooks = self.agenda.releases, self.agenda.hooks
        failures = await asyncio.gather(*(releasing.hold_the_rest(self._context, one) for one in releases))
        await self._restore_tokens(
            {one.server.name for one, bad in zip(releases, failures, strict=True) if not bad}
        )
        await asyncio.gather(*map(self._release_server, releases, failures))
        if hooks or any(step.held or step.kind is Kind.REGISTRY for step in self._board.steps):
            await self._look_for_newer_halts()
        await asyncio.gather(*map(self._undo_hook, hooks))

    async def _look_for_newer_halts(self) -> None:
        """A server guards its daemons against a late resume, but nothing so guards a hook or the level."""
        for halt in (await read_fleet(self._context, list(self.agenda.reading.folders))).view.active:
            if halt.id not in self._known:
                self._newer[halt.id] = halt
                self._context.warn(f"{OVERTAKEN}, and stands: {halt.level.title} {halt.id}")

    async def _restore_tokens(self, ready: Container[str]) -> None:
        """`ready` has the servers that are about to be released."""
        standing = [halt for halt in self.agenda.lowering.released if not self._falls(halt, ready)]
        staying = tokens.revoked_by(self._context, standing)
        await asyncio.gather(*(self._restore(name, name in staying) for name in self.agenda.registries))

    async def _restore(self, name: str, stays: bool) -> None:
        step, servers = self._registry_step(name), list(self.agenda.reading.folders)
        if stays:
            self._board.put(replace(step, status=Status.FAILED, detail=f"not restored: {_STANDS}"))
            return
        work = functools.partial(tokens.restore, self._context, name, servers, self._known)
        self._board.put(await contained(step, work))

    async def _release_server(self, release: Release, failures: Sequence[Step]) -> None:
        if failures:
            step = releasing.not_released(release, failures)
            for planned in release.steps():
                self._report(replace(step, kind=planned.kind, name=planned.name))
        else:
            signed, board = self.agenda.wish.signed, Board(self._report)
            await releasing.release_server(self._context, release, signed, board, self._undone)

    async def _undo_hook(self, name: str) -> None:
        inventory, signed = self._context.inventory, self.agenda.wish.signed
        step, halt = _hook_step(name), self.agenda.hooks[name]
        remaining = (*self.agenda.lowering.remaining, *self._newer.values())
        if any(
            one.id == halt.id and not self._falls(one, self._verified)
            for one in self.agenda.lowering.released
        ):
            self._board.put(replace(step, status=Status.FAILED, detail=f"not undone: {_STANDS}"))
        elif hookups.is_needed(inventory, name, remaining):
            self._board.put(replace(step, status=Status.FAILED, detail=f"not undone: {OVERTAKEN}"))
        else:
            ran = replace(halt, actor=signed.actor, reason=signed.reason)
            self._board.put(
                await contained(step, functools.partial(hookups.undo, inventory, name, ran, remaining))
            )

    def _report(self, step: Step) -> None:
        """A server outside `--only` stays halted whatever happens there, so it cannot fail the resume."""
        if step.kind is Kind.RECORD and step.status in (Status.DONE, Status.ALREADY):
            self._verified.add(str(step.server))
        if step.server in self._chosen:
            self._board.put(replace(step, elapsed=0.0))
        elif not step.ok:
            self._context.warn(f"{step.server} keeps its earlier halt: {step.detail}")

    def _registry_step(self, name: str) -> Step:
        return Step(Kind.REGISTRY, name, self._context.inventory.registries[name].server, Status.PLANNED)

    def _gone(self) -> tuple[Halt, ...]:
        return tuple(halt for halt in self.agenda.lowering.released if self._falls(halt, self._verified))

    def _falls(self, halt: Halt, releasers: Container[str]) -> bool:
        """A halt that none of its servers has released still stands."""
        inventory = self._context.inventory
        servers = [inventory.servers[name] for name in plan.scope_of(inventory, halt).servers]
        return any(server.name in releasers for server in servers) or all(one.retired for one in servers)

    def _journal_the_intent(self, journal: Journal) -> None:
        owed = self.agenda.reading.owed
        journal.add(*self.agenda.lowering.replacements)
        if self.agenda.hooks:
            kept.Owed(owed.servers, {**owed.hooks, **self.agenda.hooks}).write(journal)

    def _settle_journal(self, journal: Journal) -> None:
        journal.release(halt.id for halt in self._gone())
        kept.drop_notes(journal, self._undone)
        kept.Owed(self._missed_servers(), self._missed_hooks()).write(journal)

    def _missed_servers(self) -> dict[str, list[str]]:
        inventory = self._context.inventory
        owed = {name: set(ids) for name, ids in self.agenda.reading.owed.servers.items()}
        for halt in self._gone():
            for name in plan.scope_of(inventory, halt).servers:
                owed.setdefault(name, set()).add(halt.id)
        for release in self.agenda.releases:
            if release.server.name in self._verified:
                owed.get(release.server.name, set()).difference_update(release.ids)
        return {name: sorted(ids) for name, ids in owed.items() if ids and name in inventory.servers}

    def _missed_hooks(self) -> dict[str, Halt]:
        undone = {step.name for step in self._board.steps if step.kind is Kind.HOOK and step.ok}
        owed = {**self.agenda.reading.owed.hooks, **self.agenda.hooks}
        return {
            name: halt for name, halt in owed.items() if name in self._context.inventory.hooks.keys() - undone
        }


def _hook_step(name: str) -> Step:
    return Step(Kind.HOOK, name, None, Status.PLANNED)
