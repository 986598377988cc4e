"""The two ways to speak SSH behind one interface, with shared bastions and safe retries."""

import asyncio
import contextlib
import functools
import importlib
import random
import warnings
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from killswitch.threads import in_thread
from killswitch.transport import causes
from killswitch.transport.dial import dial
from killswitch.transport.shell import Stream
from killswitch.transport.target import Target
from killswitch.transport.tasks import Once, Scope, first, shared, succeeded
from killswitch.transport.turns import PATIENCE, Queue, Slots, Turn

if TYPE_CHECKING:
    from killswitch.transport.inprocess import AsyncSsh, Link

RETRY_PAUSES = (0.05, 0.15, 0.4, 0.8, 1.6)
_NEXT_JUMP_AFTER = 0.25
_REMEMBER_FAILURE = 1.0


class Bastion(Protocol):
    @property
    def alive(self) -> bool: ...


T = TypeVar("T")
B = TypeVar("B", bound=Bastion)


class Engine(Protocol[B]):
    async def bastion(self, target: Target, via: B | None, turn: Turn) -> B: ...

    async def shell(self, target: Target, via: B | None, turn: Turn, command: str) -> Stream: ...


class Router(Generic[B]):
    """Takes an engine along a server's routes."""

    def __init__(self, engine: Engine[B], queue: Queue, scope: Scope) -> None:
        self._engine = engine
        self._queue = queue
        self._scope = scope
        self._bastions: dict[Target, asyncio.Future[B]] = {}

    async def shell(self, routes: Sequence[Target], turn: Turn, command: str) -> Stream:
        """Bastions are tried side by side; the server sees a second login only if the first stalls."""
        logins = Slots(1)

        async def attempt(target: Target) -> Stream:
            via = await self._via(target, turn)
            with contextlib.closing(await logins.take()) as lease:
                lease.expire(min(PATIENCE, turn.timeout / len(routes)))
                return await self._engine.shell(target, via, turn, command)

        attempts = [functools.partial(_persist, functools.partial(attempt, target)) for target in routes]
        return await first(attempts, _NEXT_JUMP_AFTER)

    async def _via(self, target: Target, turn: Turn) -> B | None:
        if not target.via:
            return None
        turn.expect(causes.no_answer(target.via))
        task = self._bastions.get(target.via)
        if task is None or (succeeded(task) and not task.result().alive):
            task = self._bastions[target.via] = self._scope.spawn(self._connect(target.via, turn.timeout))
        return await shared(task)

    async def _connect(self, bastion: Target, timeout: float) -> B:
        turn = Turn(self._queue, timeout)

        async def attempt() -> B:
            return await self._engine.bastion(bastion, await self._via(bastion, turn), turn)

        try:
            return await turn.run(_persist(attempt))
        except Exception:
            # The servers still in the queue take this answer, instead of each failing a login of its own.
            asyncio.get_running_loop().call_later(_REMEMBER_FAILURE, self._bastions.pop, bastion)
            raise


class LazyAsyncSsh:
    """asyncssh, imported on a thread while the first connections are being made."""

    def __init__(self, queue: Queue, scope: Scope, lasting: bool) -> None:
        self._queue = queue
        self._scope = scope
        self._lasting = lasting
        self._once = Once(scope)

    async def shell(self, target: Target, via: "Link | None", turn: Turn, command: str) -> Stream:
        link = await self.bastion(target, via, turn)
        return await (await self._library()).start(target, link, turn, command)

    async def bastion(self, target: Target, via: "Link | None", turn: Turn) -> "Link":
        self._once.start("library", self._load)
        while True:
            with contextlib.ExitStack() as failure:
                way = via or failure.enter_context(await dial(target, turn))
                if link := await (await self._library()).login(target, way, turn):
                    failure.pop_all()
                    return link

    async def _library(self) -> "AsyncSsh":
        return await self._once.get("library", self._load)

    async def _load(self) -> "AsyncSsh":
        # It warns of old ciphers on import. `catch_warnings` would also act on the other threads.
        warnings.filterwarnings("ignore", module=r"asyncssh\b")
        self._queue.loading = True
        try:
            module = await in_thread(lambda: importlib.import_module("killswitch.transport.inprocess"))
        finally:
            self._queue.loading = False
        library: AsyncSsh = module.AsyncSsh(self._scope, self._lasting)
        return library


async def _persist(login: Callable[[], Awaitable[T]]) -> T:
    """Retry only what was cut off before authentication: sshd penalises failed logins."""
    for pause in RETRY_PAUSES:
        with contextlib.suppress(causes.Dropped):
            return await login()
        await asyncio.sleep(pause * random.uniform(0.5, 1.5))
    return await login()
