"""A child process as a shell: `sh` itself on this machine, or the `ssh` that leads to one."""

import asyncio
import contextlib
import os
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import IO, cast

from killswitch import headstart
from killswitch.threads import in_thread
from killswitch.transport.shell import Stream

DESCRIPTORS = 4  # Three pipes, and one to spare for starting the next child.
_PROGRESS = re.compile(r"(Authenticated to |Transferred: sent|Bytes per second: ).*\n")


class Process(Stream):
    """asyncio's own subprocesses will not do: closing one kills it, and needs a running loop."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], cwd: str | None = None):
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._unsent = bytearray()
        self.command = command
        self._child = headstart.start(command, environment, cwd)
        self._pipes = cast("list[IO[bytes]]", [self._child.stdin, self._child.stdout, self._child.stderr])
        self._stdin, stdout, stderr = (pipe.fileno() for pipe in self._pipes)
        self._sinks = {stdout: self.feed, stderr: self.feed_errors}
        for descriptor in (self._stdin, stdout, stderr):
            os.set_blocking(descriptor, False)
        for descriptor, sink in self._sinks.items():
            self._loop.add_reader(descriptor, self._receive, descriptor, sink)
        self.on_close.append(self._close_pipes)
        in_thread(self._child.wait).add_done_callback(self._exited)

    @property
    def status(self) -> int | None:
        return self._child.returncode

    def write(self, data: bytes) -> None:
        if not self.ending:
            self._unsent += data
            self._send()

    def describe(self, status: int) -> str:
        return f"killed by signal {-status}" if status < 0 else f"exit status {status}"

    def _send(self) -> None:
        try:
            del self._unsent[: os.write(self._stdin, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # It has stopped reading; its exit will say why.
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._stdin, self._send)
        else:
            self._loop.remove_writer(self._stdin)

    def _receive(self, descriptor: int, sink: Callable[[bytes], None]) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(descriptor, 1 << 20):  # No pipe holds more.
                sink(data)
            else:
                self._loop.remove_reader(descriptor)

    def _exited(self, exit: "asyncio.Future[int]") -> None:
        # The end of its output may never come: a daemon that it started can keep the pipes.
        if not self.ending:
            for descriptor, sink in self._sinks.items():
                self._receive(descriptor, sink)
            self.end(self.describe(exit.result()))
            self.close()

    def _close_pipes(self) -> None:
        while self._pipes:
            with self._pipes.pop() as pipe:
                self._loop.remove_reader(pipe.fileno())
                self._loop.remove_writer(pipe.fileno())


class Client(Process):
    """An `ssh`. It ends with its ProxyCommand when closed, which a local script must not."""

    @property
    def complaints(self) -> str:
        return _PROGRESS.sub("", super().complaints)

    def describe(self, status: int) -> str:
        return "connection lost" if status == 255 else super().describe(status)

    def close(self) -> None:
        if not self.ending:  # Once it has been reaped, its number may be someone else's.
            with contextlib.suppress(OSError):
                os.killpg(self._child.pid, signal.SIGKILL)
        super().close()
