"""Ends work that is under way, in any framework."""

import asyncio
import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Self

from killswitch.adapters.checkpoint import Checkpoint
from killswitch.gate import StopInterrupt
from killswitch.session import Session
from killswitch.text import printable

LOOK = 0.05
AGAIN = 1.0
"""Work that swallows the stop gets another after this long."""
LAST_WORDS = 0.1
EXIT_CODE = 2


class guard:
    """`with guard("scribe"):` or `async with`. A stop ends the block with `StopInterrupt`.

    In a task, the task is cancelled. In the main thread, a signal breaks off any wait. Another thread ends
    when it next runs Python. With `end_process`, the process exits with 2 whatever the block is doing.
    """

    def __init__(self, session: Session | str | None = None, *, end_process: bool = False) -> None:
        self._checkpoint, self._end_process = Checkpoint(session), end_process

    def __enter__(self) -> Self:
        self._stop: StopInterrupt | None = None
        self._over, self._ending, self._undo = threading.Event(), threading.Lock(), contextlib.ExitStack()
        check = self._checkpoint.pinned()
        try:
            check()
        except StopInterrupt as stop:
            self._exit_process(stop)
            raise
        threading.Thread(target=self._watch, args=(check, self._choose_ending()), daemon=True).start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._undo, self._ending:
            self._over.set()
        if self._stop:
            self._exit_process(self._stop)
            raise self._stop from None

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, trace)

    def _watch(self, check: Callable[[], None], end: Callable[[], object]) -> None:
        while not self._over.wait(AGAIN if self._stop else LOOK):
            try:
                check()
            except StopInterrupt as stop:
                with self._ending:
                    if self._over.is_set():
                        return
                    self._stop = stop
                    end()
                if self._end_process:
                    self._over.wait(LAST_WORDS)
                    self._exit_process(stop)

    def _exit_process(self, stop: StopInterrupt) -> None:
        if self._end_process:
            with contextlib.suppress(OSError):
                os.write(2, f"killswitch: {printable(str(stop))}\n".encode())
            os._exit(EXIT_CODE)

    def _choose_ending(self) -> Callable[[], object]:
        with contextlib.suppress(RuntimeError):
            if task := asyncio.current_task():
                return lambda: task.get_loop().call_soon_threadsafe(self._cancel, task)
        thread = threading.get_ident()
        if threading.current_thread() is threading.main_thread():
            return self._by_signal(thread)
        raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
        return lambda: raise_in(ctypes.c_ulong(thread), ctypes.py_object(StopInterrupt))

    def _cancel(self, task: "asyncio.Task[object]") -> None:
        if not self._over.is_set():
            task.cancel()
            self._undo.callback(task.uncancel)

    def _by_signal(self, thread: int) -> Callable[[], object]:
        """SIGURG is ignored by default, so one that comes late does no harm."""

        def handle(number: int, frame: object) -> None:
            if self._stop and not self._over.is_set():
                raise self._stop
            if callable(outer):
                outer(number, None)

        outer = signal.signal(signal.SIGURG, handle)
        self._undo.callback(signal.signal, signal.SIGURG, outer)
        return lambda: signal.pthread_kill(thread, signal.SIGURG)
