"""What the routes share for as long as the application runs."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from aiohttp import web

from killswitch.alerts import firings
from killswitch.alerts.intake import Intake
from killswitch.serve.web import sessions
from killswitch.serve.web.door import Door
from killswitch.serve.web.host import Host
from killswitch.serve.web.overview import Overview
from killswitch.serve.web.sessions import Sessions
from killswitch.serve.web.throttle import Throttle
from killswitch.threads import in_thread

if TYPE_CHECKING:
    from killswitch.switch import KillSwitch

T = TypeVar("T")

DISK_PATIENCE = 2.0
_LAST_WAIT = 60.0


@dataclass(frozen=True, slots=True)
class Memory:
    """What is kept in one inventory's journal."""

    intake: Intake
    sessions: Sessions


class Context:
    """One listening application."""

    def __init__(self, host: Host, *, secure: bool, port: int) -> None:
        self.host, self.secure = host, secure
        # Browsers share cookies between the ports of a host, and two fleets may be served from one.
        self.cookie = f"{'__Host-' if secure else ''}killswitch-{port}"
        self.door = Door()
        self.overview = Overview(host, self.spawn)
        self.wrong_tokens, self.wrong_secrets = Throttle(10, 60), Throttle(10, 60)
        self.wrong_pins = Throttle(5, 300)
        self.alert_requests: Counter[tuple[str, int]] = Counter()
        self._memories: dict[str, asyncio.Task[Memory]] = {}
        self._tasks: dict[asyncio.Task[Any], bool] = {}

    async def memory(self, switch: "KillSwitch") -> Memory:
        """It outlives a reload, unless that renames the inventory."""
        name = switch.inventory.name
        if name not in self._memories:
            self._memories[name] = self.spawn(self._recall(switch), False)
        return await asyncio.shield(self._memories[name])

    def spawn(self, work: Coroutine[Any, Any, T], vital: bool) -> "asyncio.Task[T]":
        """Run work that does not depend on its request. Shutting down waits for it if it is `vital`."""
        task = asyncio.create_task(work)
        self._tasks[task] = vital
        task.add_done_callback(self._tasks.pop)
        return task

    async def audit(self, event: str, **fields: Any) -> None:
        """Add to the audit log, without waiting long for a hung disk."""
        journal = self.host.switch.journal
        await asyncio.wait([in_thread(lambda: journal.audit(event, **fields))], timeout=DISK_PATIENCE)

    async def finish(self) -> None:
        """Let the halts under way end, and abandon the rest."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WAIT):
                while vital := [task for task, matters in self._tasks.items() if matters]:
                    await asyncio.wait(vital)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _recall(self, switch: "KillSwitch") -> Memory:
        fired, signed_in = await asyncio.gather(stored(switch, firings.SPACE), stored(switch, sessions.SPACE))
        return Memory(Intake(fired, self.host.activity.halt, self.spawn, self.host.say), Sessions(signed_in))


async def stored(switch: "KillSwitch", space: str) -> dict[str, Any]:
    """A space of the journal. A hung disk costs what is in it, and never a halt."""
    with contextlib.suppress(TimeoutError):
        return await asyncio.wait_for(in_thread(lambda: switch.journal.items(space)), DISK_PATIENCE)
    return {}


CONTEXT = web.AppKey("context", Context)
