"""The connections that `serve` keeps, as a Fleet that the switch can use."""

import asyncio
import functools
from collections.abc import Callable

from killswitch.inventory import Inventory, Server
from killswitch.remote import Event, Fleet, Job, Outcome
from killswitch.remote.fleet import ConnectionLost, ServerSession
from killswitch.serve.links import Link
from killswitch.transport import Connector

_ANSWER = 0.15
"""With two round trips, how long a halt waits for a sign of life. A cold one takes longer to start."""
_BUSY = 1.0
"""The longest that a silent link is excused because the others' answers are still coming in."""
_ROUTINE_ANSWER = 2.0


class KeptFleet(Fleet):
    """A job runs on the kept connection. Without one, it connects as a cold command would.

    It never joins a reconnection under way: that may be about to give up, or be far into its back-off.
    """

    def __init__(self, inventory: Inventory, on_change: Callable[[str], None]) -> None:
        super().__init__(inventory, len(inventory.servers), lasting=True)
        self._servers = inventory.servers
        self._keeper = Connector(inventory, len(inventory.servers), lasting=True)
        self._loop = asyncio.get_running_loop()
        self._owing: dict[Link, float] = {}
        self._audit: asyncio.TimerHandle | None = None
        self.links = {
            name: Link(
                functools.partial(self._keeper.open, server),
                inventory.timing.deadline,
                functools.partial(on_change, name),
            )
            for name, server in inventory.servers.items()
        }

    @property
    def armed(self) -> list[str]:
        """The servers that have a kept connection."""
        return [name for name, link in self.links.items() if link.session]

    @property
    def unarmed(self) -> list[str]:
        """The others, less those that are retired."""
        return [
            name for name, link in self.links.items() if not (link.session or self._servers[name].retired)
        ]

    def is_armed(self, name: str) -> bool:
        """Whether this server has a kept connection that is not in doubt."""
        return bool(self.links[name].trusted)

    async def until_armed(self, name: str) -> None:
        """Return once it has."""
        await self.links[name].until_armed()

    async def connect(self, server: Server, timeout: float) -> ServerSession:
        """The kept session, which is replaced if it does not answer soon."""
        link = self.links[server.name]
        if not (session := link.trusted):
            return await super().connect(server, timeout)
        if self._owing.get(link, 0.0) <= link.heard:
            self._owing[link] = self._loop.time()
        self._audit = self._audit or self._loop.call_later(_ANSWER, self._find_the_silent)
        return session

    async def ask(self, server: Server, job: Job) -> Outcome:
        """Run a routine job, on the kept connection only."""
        link, events = self.links[server.name], list[Event]()
        if not (session := link.trusted):
            return Outcome(error=link.trouble or "the connection is silent")
        asked = self._loop.time()
        watch = self._loop.call_later(_ROUTINE_ANSWER, lambda: link.doubt() if link.heard < asked else None)
        try:
            async with asyncio.timeout(job.timeout):
                error = await session.run(job, events.append)
        except (ConnectionLost, TimeoutError) as cut:
            error = str(cut) or "no answer"
        finally:
            watch.cancel()
        return Outcome(tuple(events), error)

    def close(self) -> None:
        """Hang up on every server."""
        super().close()
        self._keeper.close()

    def _find_the_silent(self) -> None:
        now, owing = self._loop.time(), self._owing
        self._owing = {link: asked for link, asked in owing.items() if link.heard < asked}
        # On a busy controller answers queue up, and a login for each would only make that worse.
        busy = any(link.heard > now - _ANSWER / 3 for link in owing.keys() - self._owing.keys())
        for link, asked in list(self._owing.items()):
            if now - asked >= (_BUSY if busy else _ANSWER) + 2 * link.trip:
                del self._owing[link]
                link.doubt()
        self._audit = self._loop.call_later(_ANSWER / 3, self._find_the_silent) if self._owing else None
