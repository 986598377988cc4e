"""Runs jobs on servers: one connection each, under one deadline, with every fault as a result."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable

from killswitch.inventory import Inventory, Server
from killswitch.remote.events import Event, Outcome
from killswitch.remote.script import Job
from killswitch.remote.session import Cut, Session
from killswitch.text import printable, seconds
from killswitch.transport import Connector, Unreachable

_TRIES = 3


class Fleet:
    """The connections of one command, or with `lasting`, those that `serve` keeps."""

    def __init__(self, inventory: Inventory, servers: int, lasting: bool = False) -> None:
        self._connector = Connector(inventory, servers, lasting=lasting)
        self._sessions: dict[str, asyncio.Task[Session | Unreachable]] = {}
        self._users: Counter[str] = Counter()

    @contextlib.asynccontextmanager
    async def keep(self, server: Server) -> AsyncIterator[None]:
        """Let the jobs that run meanwhile share one connection."""
        self._users[server.name] += 1
        try:
            yield
        finally:
            self._users[server.name] -= 1
            if not self._users[server.name]:
                self._drop(server.name)

    async def run(self, server: Server, job: Job, on_event: Callable[[Event], None] | None = None) -> Outcome:
        """Run a job, and run it again while time remains if the connection is cut."""
        events: list[Event] = []

        def take(event: Event) -> None:
            events.append(event)
            if on_event:
                on_event(event)

        async with self.keep(server):
            error = await self._attempt(server, job, take)
        return Outcome(tuple(events), printable(error))

    async def connect(self, server: Server, timeout: float) -> Session:
        """The server's session, which lasts while someone keeps it. Raises Unreachable."""
        if server.name not in self._sessions or _is_over(self._sessions[server.name]):
            self._drop(server.name)
            self._sessions[server.name] = asyncio.create_task(self._open(server, timeout))
        opened = await asyncio.shield(self._sessions[server.name])
        if isinstance(opened, Unreachable):
            raise opened
        return opened

    def close(self) -> None:
        """Hang up on every server. Jobs that have arrived carry on."""
        for name in list(self._sessions):
            self._drop(name)
        self._connector.close()

    async def _attempt(self, server: Server, job: Job, take: Callable[[Event], None]) -> str:
        clock = asyncio.get_running_loop().time
        asked, left, deadline, cut = clock(), job.timeout, 0.0, ""
        for _ in range(_TRIES):
            try:
                session = await self.connect(server, left)
                # The time that a server waited for its turn is not held against it.
                deadline = deadline or max(asked, session.shell.started) + job.timeout
                async with asyncio.timeout_at(deadline):
                    return await session.run(job, take)
            except Unreachable as error:
                return f"{cut}; {error}" if cut else str(error)
            except TimeoutError:
                session.close()
                return f"no answer from {server.name} within {seconds(job.timeout)}"
            except Cut as error:
                cut, left = f"lost {server.name} part-way ({error})", max(deadline - clock(), 0.1)
        return cut

    async def _open(self, server: Server, timeout: float) -> Session | Unreachable:
        try:
            return Session(await self._connector.open(server, timeout))
        except Unreachable as error:
            return error

    def _drop(self, name: str) -> None:
        opening = self._sessions.pop(name, None)
        if opening and not opening.cancel() and (session := _session(opening)):
            session.close()


def _session(opening: asyncio.Task[Session | Unreachable]) -> Session | None:
    opened = None if opening.cancelled() else opening.result()
    return opened if isinstance(opened, Session) else None


def _is_over(opening: asyncio.Task[Session | Unreachable]) -> bool:
    if not opening.done():
        return False
    session = _session(opening)
    return session is None or session.ended.done()
