"""A running `sh -s`, however it was reached."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

from killswitch.text import printable

# The quotes tell a shell from a forced command that merely echoes its input.
_GREETING = b'echo killswitch"-"ready\n'
_ANSWER = b"killswitch-ready\n"
_TAIL = 4096


class Unreachable(Exception):
    """No shell could be started. Its text is one line: place, cause and remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class Shell(ABC):
    """The standard input and output of `sh -s` on one server."""

    started: float
    """`loop.time()` when the server's turn came, moved on by any time the controller was too busy for it."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Send to its standard input. Never blocks and never raises."""

    @abstractmethod
    async def read(self) -> bytes:
        """The next piece of its output, or `b""` once it has ended. Safe to cancel."""

    @abstractmethod
    def explain(self) -> str:
        """Why it ended, in one line."""

    @abstractmethod
    def close(self) -> None:
        """Hang up at once. A script that has arrived carries on."""


class Stream(Shell):
    """What the transports share: each feeds it bytes, and tells it of the end."""

    def __init__(self) -> None:
        self.on_close: list[Callable[[], object]] = []
        self.ending = ""
        self._output = bytearray()
        self._errors = b""
        self._greeted = False
        self._changed = asyncio.Event()

    def feed(self, data: bytes) -> None:
        self._output += data
        if not self._greeted:
            _, answer, rest = self._output.partition(_ANSWER)
            self._output = rest if answer else self._output[-_TAIL:]
            if answer:
                self._greeted, self._errors = True, b""
        self._changed.set()

    def feed_errors(self, data: bytes) -> None:
        self._errors = (self._errors + data)[-_TAIL:]

    def end(self, why: str) -> None:
        self.ending = self.ending or why
        self._changed.set()

    async def greet(self) -> bool:
        """Wait for proof that a shell reads what is written, dropping what the login printed first."""
        self.write(_GREETING)
        try:
            while not (self._greeted or self.ending):
                await self._change()
        finally:
            if not self._greeted:
                self.close()
        return self._greeted

    async def read(self) -> bytes:
        while not (self._output or self.ending):
            await self._change()
        data = bytes(self._output)
        self._output.clear()
        return data

    async def everything(self) -> bytes:
        """All the output of a program that is not a shell."""
        self._greeted = True
        while not self.ending:
            await self._change()
        return await self.read()

    @property
    def alive(self) -> bool:
        return not self.ending

    @property
    def complaints(self) -> str:
        """The end of its standard error. `nologin` and its kind complain on standard output instead."""
        said = self._errors if self._greeted else bytes(self._output) + b"\n" + self._errors
        return said.decode(errors="replace")

    def explain(self) -> str:
        last = " ".join(" ".join(self.complaints.strip().splitlines()[-3:]).split())[-300:]
        return printable(f"{self.ending}: {last}" if last else self.ending)

    def close(self) -> None:
        self.end("closed by the controller")
        while self.on_close:
            self.on_close.pop()()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
