"""Blocking work that may never return."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def in_thread(work: Callable[[], T]) -> "asyncio.Future[T]":
    """Start `work` on a thread of its own, which neither other work nor the exit waits for.

    asyncio's pool has a few threads and joins them at exit, so one hung disk or name lookup
    there would stall healthy servers and then the command itself.
    """
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def deliver(settle: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed: nobody is waiting.
            loop.call_soon_threadsafe(lambda: None if future.done() else settle())

    def run() -> None:
        try:
            value = work()
        except Exception as error:
            failure = error
            deliver(lambda: future.set_exception(failure))
        else:
            deliver(lambda: future.set_result(value))

    threading.Thread(target=run, daemon=True).start()
    return future
