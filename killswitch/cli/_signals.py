"""Runs async work so that no signal costs the operator the work or its report."""

import signal
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

_TIDY_UP = 1.0
_REPORT = 2.0


def outlive_the_terminal() -> None:
    """Carry on when the phone's connection drops. A handler, because children would inherit SIG_IGN."""
    signal.signal(signal.SIGHUP, lambda *_: None)


def drive(work: "Callable[[asyncio.Event], Awaitable[T]]", warn: Callable[[str], None]) -> T:
    """Run `work(interrupt)`, with Ctrl-C and SIGTERM setting `interrupt`.

    `asyncio.run` would wait without limit for stray tasks and threads before the report could be printed.
    """
    import asyncio

    outlive_the_terminal()
    loop = asyncio.new_event_loop()
    interrupt = asyncio.Event()
    loop.set_exception_handler(lambda _, context: warn(_describe(context)))
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, interrupt.set)

    async def run() -> T:
        return await work(interrupt)

    try:
        return loop.run_until_complete(run())
    finally:
        loop.run_until_complete(_end_strays())
        loop.close()
        if interrupt.is_set():
            _let_the_report_out()


class Interrupted(Exception):
    """Ctrl-C or SIGTERM ended work that has no partial result."""


async def unless(interrupt: "asyncio.Event", work: Awaitable[T]) -> T:
    """The result of `work`, which is cancelled if `interrupt` is set first."""
    import asyncio

    task, watch = asyncio.ensure_future(work), asyncio.ensure_future(interrupt.wait())
    await asyncio.wait([task, watch], return_when=asyncio.FIRST_COMPLETED)
    watch.cancel()
    if interrupt.is_set():
        task.cancel()
        await asyncio.wait([task])
        raise Interrupted
    return task.result()


async def _end_strays() -> None:
    import asyncio

    strays = asyncio.all_tasks() - {asyncio.current_task()}
    for task in strays:
        task.cancel()
    if strays:
        await asyncio.wait(strays, timeout=_TIDY_UP)


def _let_the_report_out() -> None:
    """People press Ctrl-C several times."""
    until = time.monotonic() + _REPORT

    def later(*_: object) -> None:
        if time.monotonic() > until:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, later)


def _describe(context: dict[str, Any]) -> str:
    error = context.get("exception")
    return f"{context['message']}: {type(error).__name__}: {error}" if error else str(context["message"])
