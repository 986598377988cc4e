"""What one halt, resume or status works with."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from killswitch import plan
from killswitch.inventory import Inventory, Server
from killswitch.journal import Journal
from killswitch.model import Status, Step
from killswitch.remote import Fleet
from killswitch.remote.jobs import Site
from killswitch.remote.targets import Target
from killswitch.text import printable
from killswitch.threads import in_thread

T = TypeVar("T")

JOURNAL_WAIT = 3.0
_JOURNAL_HANGS = "the journal did not answer, so this run may be missing from it; check KILLSWITCH_STATE_DIR"


@dataclass
class Context:
    """An inventory, its journal, and connections to its servers."""

    inventory: Inventory
    journal: Journal
    fleet: Fleet
    interrupt: asyncio.Event = field(default_factory=asyncio.Event)
    warnings: list[str] = field(default_factory=list)

    @functools.cached_property
    def targets(self) -> dict[str, Target]:
        """Each daemon's target, by name."""
        return {name: Target.of(daemon) for name, daemon in self.inventory.daemons.items()}

    @functools.cached_property
    def _placed(self) -> dict[str, tuple[Target, ...]]:
        placed = plan.by_server(self.inventory.daemons.values())
        return {server: tuple(self.targets[d.name] for d in daemons) for server, daemons in placed.items()}

    def site(self, server: Server) -> Site:
        """What every job on this server is told."""
        return Site(server.dir, self.inventory.timing, self._placed.get(server.name, ()))

    def warn(self, warning: str) -> None:
        """Add a line to the result that does not change its verdict."""
        self.warnings.append(printable(warning))

    async def ask_journal(self, work: Callable[[Journal], T], otherwise: T, wait: float | None = None) -> T:
        """Use the journal on a thread of its own, because a disk can hang. A short `wait` ends quietly."""
        working = in_thread(lambda: work(self.journal))
        await asyncio.wait([working], timeout=wait or JOURNAL_WAIT)
        if working.done():
            return working.result()
        if wait is None:
            self.warn(_JOURNAL_HANGS)
        return otherwise

    async def unless_interrupted(self, work: Awaitable[object]) -> bool:
        """Wait for `work`, or cancel it and return False once the run is interrupted."""
        working, waiting = asyncio.ensure_future(work), asyncio.ensure_future(self.interrupt.wait())
        try:
            await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiting.cancel()
            working.cancel()
            await asyncio.wait([working, waiting])
        if not working.cancelled():
            working.result()
        return not working.cancelled()


async def contained(step: Step, work: Callable[[], Awaitable[Step]]) -> Step:
    """Run one of the controller's own steps. A fault in it must not reach the others."""
    try:
        return replace(await work(), kind=step.kind, name=step.name, server=step.server)
    except Exception as error:
        return replace(step, status=Status.UNKNOWN, detail=own_fault(error))


def own_fault(error: Exception) -> str:
    """A fault of killswitch itself, as a step's detail. Its text stays out: it may quote a password."""
    return f"killswitch hit a {type(error).__name__} here"
