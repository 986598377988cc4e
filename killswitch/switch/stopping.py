"""One server's part of a halt."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from killswitch.model import Halt, Kind, Status
from killswitch.plan import ServerPlan
from killswitch.remote import Event, Outcome, folder, jobs
from killswitch.remote.folder import Fact, Folder
from killswitch.remote.targets import Target
from killswitch.switch.board import Board
from killswitch.switch.context import Context, own_fault
from killswitch.switch.verdicts import Verdicts


@dataclass(frozen=True, slots=True)
class Order:
    """A halt as it is sent to each server."""

    halt: Halt
    record: str
    ask: Sequence[str] = ()
    """Ids of which the server should say whether it has released them."""


@dataclass(frozen=True, slots=True)
class Stopped:
    """What a server's run showed, beyond its steps."""

    folder: Folder | None
    """Its records, if it got as far as listing them."""
    at_large: frozenset[str]
    """The daemons that are running there, or may be."""
    released: bool
    """It has released this halt, and did nothing."""


async def stop_server(
    context: Context, order: Order, plan: ServerPlan, board: Board, on_signalled: Callable[[], object] = tuple
) -> Stopped:
    """Run the halt's script there, and put a verdict for each of its steps on the board."""
    server = plan.server
    targets = [*(context.targets[daemon.name] for daemon in plan.daemons), *map(Target.of, plan.env_files)]
    listener = _Listener(context, order.halt, plan, targets, board, on_signalled)
    try:
        job = jobs.halt_job(context.site(server), order.halt, order.record, targets, plan.gated, order.ask)
        outcome = await context.fleet.run(server, job, listener.take)
    except Exception as error:
        outcome = Outcome(error=own_fault(error))
    listener.verdicts.close(Status.UNKNOWN, outcome.error)
    await asyncio.gather(*listener.saving)
    at_large = frozenset(
        step.name
        for number, step in listener.verdicts.steps.items()
        if step.kind is Kind.DAEMON
        and (number in listener.verdicts.running or board.get(step).status is Status.UNKNOWN)
    )
    seen = None if outcome.error else folder.read(outcome.events, context.inventory.name)
    return Stopped(seen, at_large, listener.released)


class _Listener:
    def __init__(
        self,
        context: Context,
        halt: Halt,
        plan: ServerPlan,
        targets: Sequence[Target],
        board: Board,
        on_signalled: Callable[[], object],
    ) -> None:
        self._context, self._halt, self._plan, self._on_signalled = context, halt, plan, on_signalled
        self._targets = {str(n): target for n, target in enumerate(targets)}
        self._unsaved: dict[str, tuple[Fact, ...]] = {}
        self.verdicts = Verdicts(plan.server, list(plan.steps()), board)
        self.saving: list[asyncio.Future[None]] = []
        self.released = False

    def take(self, event: Event) -> None:
        first = event.padded(1)[0]
        target = self._targets.get(first)
        if event.name == "step":
            self.verdicts.take(event)
            self._on_signalled()
        elif event.name == "spared" and target and target.name in self._plan.gated:
            detail = f"left running: its gate refuses {', '.join(self._halt.assets)}"
            self.verdicts.give(first, Status.DONE, detail, held=True, spared=True)
        elif event.name == "unsaved" and target:
            facts = self._unsaved[first] = (*self._unsaved.get(first, ()), event.fields[1:])
            saving = self._context.keeper.keep(self._plan.server.name, self._halt, target, facts)
            self.saving.append(asyncio.ensure_future(saving))
        elif event.name == "lost":
            self._context.warn(f"protected {first} on {self._plan.server.name} went down during the halt")
        elif event.name == "refused":
            self.released = True
            self.verdicts.close(Status.FAILED, "a resume has already released this halt here; halt again")
