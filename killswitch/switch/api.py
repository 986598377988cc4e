"""The public face of the switch: guard, plan, journal the intent, run, report."""

import asyncio
import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Coroutine, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from killswitch import inventory as inventories
from killswitch import plan
from killswitch.inventory import Inventory
from killswitch.journal import Journal
from killswitch.model import FleetStatus, Halt, HaltResult, Level, Step
from killswitch.plan import Plan
from killswitch.remote import Fleet
from killswitch.switch import guards, requests, results, rules
from killswitch.switch.board import Board, OnStep
from killswitch.switch.context import Context, own_fault
from killswitch.switch.halting import Halting
from killswitch.switch.reading import Memory, agree

if TYPE_CHECKING:
    from killswitch.actions.venues import Venues
    from killswitch.switch.resuming import Resuming

P = ParamSpec("P")
T = TypeVar("T")
Names = str | Iterable[str] | None

_INTENT_WAIT = 0.25
"""How long the first signal waits for the journal."""


def _blocking(
    method: Callable[Concatenate["KillSwitch", P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["KillSwitch", P], T]:
    def call(self: "KillSwitch", /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            # A notebook or an async bot already has a loop on this thread, and must be able to halt.
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                return pool.submit(asyncio.run, method(self, *args, **kwargs)).result()
        return asyncio.run(method(self, *args, **kwargs))

    call.__doc__, call.__wrapped__ = method.__doc__, method  # type: ignore[attr-defined]
    return call


class KillSwitch:
    """Halts and resumes the fleet of one inventory.

    `serve` passes the connections and venue clients that it keeps, and its own way to send notices.
    Without them, each call opens and closes its own.
    """

    def __init__(
        self,
        inventory: Inventory,
        *,
        fleet: Fleet | None = None,
        venues: "Venues | None" = None,
        announce: results.Announce | None = None,
    ) -> None:
        self.inventory = inventory
        self.journal = Journal(inventory.name)
        self._fleet, self._venues, self._announce = fleet, venues, announce

    @classmethod
    def from_file(cls, path: str | os.PathLike[str] | None = None, *, last_good: bool = False) -> Self:
        """The switch for this inventory, or for the one in the usual places. Raises InventoryError."""
        found, _ = inventories.find(None if path is None else os.fspath(path))
        return cls(inventories.load(found, last_good=last_good))

    @property
    def active_level(self) -> Level:
        """The highest halt that the journal knows to be unreleased. `status` asks the servers."""
        return rules.highest(self.journal.active())

    def needs_pin(self, level: Level | int) -> bool:
        """Whether halting at this level, or releasing it, takes the PIN."""
        return guards.needs_pin(self.inventory, Level(level))

    def plan(self, level: Level | int | str, *, assets: Names = (), only: Names = ()) -> tuple[Step, ...]:
        """The steps of such a halt. Nothing is contacted or logged."""
        halt = requests.halt(self.inventory, level, assets, only, requests.signature(None, ""))
        return plan.make(self.inventory, halt).steps()

    async def halt_async(
        self,
        level: Level | int | str,
        *,
        assets: Names = (),
        reason: str = "",
        pin: str | None = None,
        confirmation: str | None = None,
        dry_run: bool = False,
        actor: str | None = None,
        only: Names = (),
        wait: bool = False,
        halt_id: str | None = None,
        without_pin: bool = False,
        on_accept: Callable[[Halt, bool], object] | None = None,
        on_step: OnStep | None = None,
        interrupt: asyncio.Event | None = None,
    ) -> HaltResult:
        """Stop what this level covers, and verify it.

        A refusal is a result, not an exception; a request that makes no sense raises UsageError.
        `wait` retries until all is verified. `without_pin` opens level 3 alone, for alert rules.
        `on_accept` gets the halt, and whether it was journaled, just before the first signal.
        Once `interrupt` is set, the result says what is known so far.
        """
        board = Board(on_step)
        halt = requests.halt(self.inventory, level, assets, only, requests.signature(actor, reason), halt_id)
        planned = plan.make(self.inventory, halt)
        with self._context(len(planned.servers), interrupt) as context:
            if dry_run:
                board.expect(planned.steps())
                return await _unstarted(context, halt, planned, board, None)
            if refusal := await guards.check_halt(
                self.inventory, halt.level, pin, confirmation, without_pin=without_pin
            ):
                return await _unstarted(context, halt, planned, board, refusal)
            return await context.see_through(self._run_halt(context, halt, planned, board, wait, on_accept))

    async def resume_async(
        self,
        *,
        to: Level | int | str | None = None,
        assets: Names = (),
        restore_tokens: bool = False,
        pin: str | None = None,
        reason: str = "",
        dry_run: bool = False,
        actor: str | None = None,
        only: Names = (),
        ids: Names = None,
        leave_down: Names = (),
        on_step: OnStep | None = None,
        interrupt: asyncio.Event | None = None,
    ) -> HaltResult:
        """Release every halt, or step down `to` a level, or release `assets`, and undo what they changed.

        A dry run reads the servers and needs no PIN. Pass its `released` as `ids`, and no halt made
        since is released. The daemons in `leave_down` are released without being started.
        """
        from killswitch.switch import agenda
        from killswitch.switch.lowering import Wish
        from killswitch.switch.resuming import Resuming

        board = Board(None if dry_run else on_step)
        wish = Wish(
            requests.signature(actor, reason),
            None if to is None else Level.parse(to),
            requests.assets_to_release(assets),
            requests.names(only),
            None if ids is None else frozenset(requests.names(ids)),
            restore_tokens,
            requests.names(leave_down),
        )
        # A start can take long, so a resume never uses the connections that are kept for halts.
        with self._context(len(self.inventory.servers), interrupt, kept=False) as context:
            resuming = Resuming(context, await agenda.draw_up(context, wish), board)
            guarded = Level.ALL if restore_tokens else resuming.agenda.level
            refusal = None if dry_run else await guards.check_pin(self.inventory, guarded, pin)
            if not refusal:
                resuming.plan()
            if dry_run or refusal:
                result = results.of_resume(self.inventory, resuming, board)
                return await results.conclude(context, results.unstarted(result, refusal))
            return await context.see_through(self._run_resume(context, resuming, board))

    async def status_async(self, *, only: Names = ()) -> FleetStatus:
        """Ask the servers which halts are active, and what each daemon is really doing."""
        from killswitch.switch.status import status

        with self._context(len(self.inventory.servers)) as context:
            found = await status(context, requests.names(only))
            return replace(found, warnings=results.warnings(context))

    async def history_async(self, halt_id: str | None = None) -> tuple[list[dict[str, Any]], list[Step]]:
        """The servers' timeline of every halt or of one, and a step for each server that is missing."""
        from killswitch.switch.history import history

        with self._context(len(self.inventory.servers)) as context:
            return await history(context, halt_id)

    halt = _blocking(halt_async)
    resume = _blocking(resume_async)
    status = _blocking(status_async)
    history = _blocking(history_async)

    @contextlib.contextmanager
    def _context(
        self, servers: int, interrupt: asyncio.Event | None = None, kept: bool = True
    ) -> Iterator[Context]:
        lent = self._fleet if kept else None
        fleet = lent or Fleet(self.inventory, servers)
        try:
            yield Context(self.inventory, self.journal, fleet, interrupt or asyncio.Event())
        finally:
            if not lent:
                fleet.close()

    async def _run_halt(
        self,
        context: Context,
        halt: Halt,
        planned: Plan,
        board: Board,
        wait: bool,
        on_accept: Callable[[Halt, bool], object] | None,
    ) -> HaltResult:
        venues = self._venues or _own_venues(context)
        halting = Halting(context, halt, planned, board, venues, await _accept(context, halt, on_accept))
        announcing = asyncio.create_task(results.log_the_start(context, halt, halting.signalled))
        try:
            await halting.run(wait)
        finally:
            halting.signalled.set()
            if venues and not self._venues:
                with contextlib.suppress(Exception):
                    await venues.close()
            await announcing
        memory = await context.ask_journal(lambda j: Memory(j.active(), j.released()), Memory())
        view = await agree(context, replace(memory, active=[*memory.active, halt]), halting.folders)
        return await results.conclude(
            context, results.of_halt(halt, planned, board, view.level), self._announce
        )

    async def _run_resume(self, context: Context, resuming: "Resuming", board: Board) -> HaltResult:
        await resuming.run()
        return await results.conclude(
            context, results.of_resume(self.inventory, resuming, board), self._announce
        )


async def _unstarted(
    context: Context, halt: Halt, planned: Plan, board: Board, refusal: str | None
) -> HaltResult:
    active = rules.highest(await context.ask_journal(Journal.active, []))
    result = results.of_halt(halt, planned, board, active)
    return await results.conclude(context, results.unstarted(result, refusal))


async def _accept(
    context: Context, halt: Halt, on_accept: Callable[[Halt, bool], object] | None
) -> list[Halt]:
    """Journal the intent, and return the halts that the journal has."""
    nothing: tuple[bool, list[Halt]] = (False, [])
    journaled, active = await context.ask_journal(lambda j: (j.add(halt), j.active()), nothing, _INTENT_WAIT)
    if on_accept:
        with contextlib.suppress(Exception):
            on_accept(halt, journaled)
    return active


def _own_venues(context: Context) -> "Venues | None":
    """A fault here leaves each venue's step unknown, and the stops go ahead."""
    if not context.inventory.venues:
        return None
    try:
        from killswitch.actions.venues import Venues

        venues = Venues(context.inventory)
        venues.read_credentials()
    except Exception as error:
        context.warn(f"cannot prepare the venues: {own_fault(error)}")
        return None
    return venues
