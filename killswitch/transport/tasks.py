"""Concurrent work that leaves nothing open when it is abandoned."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from typing import Any, Protocol, TypeVar

from killswitch.transport.shell import Stream, Unreachable


class Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T")
C = TypeVar("C", bound=Closable)
S = TypeVar("S", bound=Stream)


class TaskScope:
    """Owns a connector's tasks and connections, so that one call ends them all."""

    def __init__(self) -> None:
        self.closed = False
        self._tasks: set[asyncio.Future[Any]] = set()
        self._streams: set[Stream] = set()

    def spawn(self, work: Awaitable[T]) -> "asyncio.Future[T]":
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def hold(self, stream: S) -> S:
        self._streams.add(stream)
        stream.on_close.append(lambda: self._streams.discard(stream))
        return stream

    def close(self) -> None:
        self.closed = True
        for task in list(self._tasks):
            task.cancel()
        for stream in list(self._streams):
            stream.close()

    def _forget(self, task: "asyncio.Future[Any]") -> None:
        self._tasks.discard(task)
        succeeded(task)  # Reading the exception keeps asyncio from logging it.


class Once:
    """Work that many servers need and only the first one starts."""

    def __init__(self, scope: TaskScope) -> None:
        self._scope = scope
        self._tasks: dict[Hashable, asyncio.Future[Any]] = {}

    def start(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> "asyncio.Future[T]":
        if key not in self._tasks:
            self._tasks[key] = self._scope.spawn(work())
        return self._tasks[key]

    async def get(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        return await shared(self.start(key, work))


async def shared(task: "asyncio.Future[T]") -> T:
    """The task's result. A waiter that gives up does not cancel it for the others."""
    if not task.done():
        await asyncio.wait([task])
    return task.result()


def succeeded(task: "asyncio.Future[Any]") -> bool:
    return task.done() and not task.cancelled() and task.exception() is None


def close_when_done(task: "asyncio.Future[C]") -> None:
    """Nobody wants what this task opens any more."""
    task.add_done_callback(lambda _: task.result().close() if succeeded(task) else None)


async def first(attempts: Sequence[Callable[[], Coroutine[Any, Any, C]]], stagger: float) -> C:
    """The first attempt to succeed. Each starts when the one before has failed or had `stagger` seconds."""
    if len(attempts) == 1:
        return await attempts[0]()
    waiting = list(attempts)
    running: list[asyncio.Task[C]] = []
    causes: dict[str, None] = {}
    try:
        while waiting or running:
            if waiting:
                running.append(asyncio.create_task(waiting.pop(0)()))
            await asyncio.wait(running, timeout=stagger, return_when=asyncio.FIRST_COMPLETED)
            for task in [task for task in running if task.done()]:
                running.remove(task)
                try:
                    return task.result()
                except Unreachable as error:
                    causes[str(error)] = None
        raise Unreachable("; ".join(causes))
    finally:
        for task in running:
            task.cancel()
            close_when_done(task)
