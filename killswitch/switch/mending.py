"""Sends a server the part of a halt that it is in breach of, and logs what came of it."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from killswitch.model import Halt, Kind, Role, Status, Step
from killswitch.plan import Plan, ServerPlan
from killswitch.remote import records
from killswitch.switch.armed import Log
from killswitch.switch.board import Board
from killswitch.switch.breaches import Wanted
from killswitch.switch.context import Context
from killswitch.switch.halting import Halting
from killswitch.switch.stopping import Order, stop_server

if TYPE_CHECKING:
    from killswitch.actions.venues import Venues

_REPEAT = 60.0
"""A failure that goes on is logged again this often."""


class Mender:
    """Each halt goes out under its own id: that is idempotent, and refused where it was released."""

    def __init__(self, context: Context, venues: "Venues | None", log: Log) -> None:
        self._context, self._venues, self._log = context, venues, log
        self._at_work: Counter[str] = Counter()
        self._failed: dict[tuple[str, ...], float] = {}
        self._rest_until: dict[tuple[str, str], float] = {}
        self._clock = asyncio.get_running_loop().time
        self._cancelling = asyncio.Lock()
        self._to_cancel: set[str] = set()

    def is_at_work(self, server: str) -> bool:
        """Whether something that it sent there has yet to end."""
        return bool(self._at_work[server])

    def is_due(self, server: str, daemon: str) -> bool:
        """A daemon that would not stop is left for as long as that took: a resume waits for halts at work."""
        return self._clock() >= self._rest_until.get((server, daemon), 0.0)

    async def mend(self, orders: Wanted, plan_of: Callable[[Halt], Plan | None], *, returned: bool) -> None:
        """Apply these in turn. A trader that was running may have placed orders, so cancel those again."""
        name = orders[0][1].server.name
        self._at_work[name] += 1
        try:
            traded = [halt for halt, plan in orders if await self._apply(halt, plan, returned)]
        finally:
            self._at_work[name] -= 1
        for halt in traded:
            await self._cancel_orders(halt, plan_of)

    async def _apply(self, halt: Halt, plan: ServerPlan, returned: bool) -> bool:
        """Returns whether it stopped a trading daemon."""
        board, name = Board(), plan.server.name
        if (await stop_server(self._context, Order(halt, records.encode(halt)), plan, board)).released:
            return False
        for step in (step for step in board.steps if not step.ok):
            self._rest_until[name, step.name] = self._clock() + board.elapsed
        stopped = [
            s.name for s in board.steps if s.kind is Kind.DAEMON and s.status is Status.DONE and not s.spared
        ]
        if returned:
            done = (
                f"{name} lacked the {halt.level.title} {halt.id}; stopped {', '.join(stopped) or 'nothing'}"
            )
            self._tell("server_halted", done, halt, name, board.steps)
        else:
            done = f"{', '.join(daemon.name for daemon in plan.daemons)} came back on {name}"
            self._tell(
                "respawn_stopped",
                f"{done}; stopped {', '.join(stopped) or 'nothing'}",
                halt,
                name,
                board.steps,
            )
        return any(daemon.role is Role.TRADING and daemon.name in stopped for daemon in plan.daemons)

    async def _cancel_orders(self, halt: Halt, plan_of: Callable[[Halt], Plan | None]) -> None:
        self._to_cancel.add(halt.id)
        async with self._cancelling:  # One sweep does for all the servers that were waiting for it.
            plan = plan_of(halt) if halt.id in self._to_cancel else None
            self._to_cancel.discard(halt.id)
            if steps := tuple(step for step in (plan.actions if plan else ()) if step.kind is Kind.VENUE):
                board = Board()
                await Halting(self._context, halt, Plan((), steps, (), (), ()), board, self._venues, ()).run(
                    False
                )
                done = f"went through {', '.join(step.name for step in steps)} again for open orders"
                self._tell("orders_cancelled", done, halt, "", board.steps)

    def _tell(self, event: str, text: str, halt: Halt, server: str, steps: Sequence[Step]) -> None:
        now, failures = self._clock(), [step for step in steps if not step.ok]
        self._failed = {key: at for key, at in self._failed.items() if now - at < _REPEAT}
        key = (event, halt.id, server, *(step.name for step in failures))
        progress = any(step.status is Status.DONE for step in steps)
        if failures and key in self._failed and not progress:
            return
        self._failed[key] = now
        text += "".join(f"; {step.status.upper()} {step.name}: {step.detail}" for step in failures)
        fields = {"halt_id": halt.id, "server": server or None, "steps": [step.to_dict() for step in steps]}
        self._log(event, text, success=not failures, **fields)
