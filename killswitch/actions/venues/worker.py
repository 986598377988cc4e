"""The controller's side of the process in which ccxt runs.

Loading ccxt holds the interpreter for about a second, and a venue's name lookup can hang a thread
that the exit would wait for. In a process of its own, neither can hold up a signal or the result.
"""

import asyncio
import contextlib
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from killswitch.actions.command import last_words
from killswitch.model import Step
from killswitch.text import seconds

HEARTBEAT = 1.0
SILENCE = 30.0
"""How long a worker may say nothing. It has to cover loading ccxt on a machine under load."""
LINE_LIMIT = 1 << 26

_CODE = "import asyncio; from killswitch.actions.venues.desk import main; asyncio.run(main())"


class WorkerLost(Exception):
    """The worker gave no step."""


class WorkerEnded(WorkerLost):
    """It crashed or was killed, so another may do better."""


class Worker:
    """One worker process. Requests and answers are lines of JSON, so credentials stay in a pipe."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _CODE],
            env={**environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for the controller to answer.
        )
        self._numbers = itertools.count()
        self._inboxes: dict[int, asyncio.Queue[dict[str, Any] | None]] = {}
        self._outbox: asyncio.Queue[object] = asyncio.Queue()
        self._noise = ""
        self._loop = asyncio.get_running_loop()
        self._talking = asyncio.create_task(self._talk())

    @property
    def usable(self) -> bool:
        """Whether it can take a request from the running loop."""
        listening = not self._talking.done() and self._loop is asyncio.get_running_loop()
        return listening and self._process.poll() is None

    async def ask(self, request: dict[str, Any], traders: "asyncio.Future[list[str]] | None" = None) -> Step:
        """Send a request, pass on the traders' report when it comes, and wait for the step."""
        number = next(self._numbers)
        inbox = self._inboxes[number] = asyncio.Queue()

        def pass_on(report: "asyncio.Future[list[str]]") -> None:
            running = ["trading daemons"] if report.cancelled() or report.exception() else report.result()
            self._outbox.put_nowait({"id": number, "traders": list(running)})

        self._outbox.put_nowait({"id": number, **request})
        if traders is not None:
            traders.add_done_callback(pass_on)
        try:
            return await self._step(inbox)
        finally:
            del self._inboxes[number]
            self._outbox.put_nowait({"id": number})  # If the caller gave up, so must the worker.

    def end(self) -> None:
        """End the process at once."""
        self._process.kill()
        self._process.wait()

    async def close(self) -> None:
        """End the process, and leave nothing of it behind."""
        self.end()
        if self._loop is asyncio.get_running_loop():
            await self._talking

    async def _step(self, inbox: "asyncio.Queue[dict[str, Any] | None]") -> Step:
        try:
            while message := await asyncio.wait_for(inbox.get(), SILENCE):
                if "step" in message:
                    return Step.from_dict(message["step"])
        except TimeoutError:
            await self.close()
            raise WorkerLost(f"said nothing for {seconds(SILENCE)}") from None
        raise WorkerEnded(f"ended: {last_words(self._noise)}" if self._noise else "ended")

    async def _talk(self) -> None:
        lines = asyncio.StreamReader(limit=LINE_LIMIT)
        try:
            with contextlib.ExitStack() as stack:
                protocol = asyncio.StreamReaderProtocol(lines)
                stack.callback(
                    (await self._loop.connect_read_pipe(lambda: protocol, self._process.stdout))[0].close
                )
                pipe, _ = await self._loop.connect_write_pipe(asyncio.Protocol, self._process.stdin)
                stack.callback(pipe.close)
                stack.callback(asyncio.create_task(self._write(pipe)).cancel)
                while line := await lines.readline():
                    self._deliver(line)
        finally:
            self.end()
            for inbox in self._inboxes.values():
                inbox.put_nowait(None)

    async def _write(self, pipe: asyncio.WriteTransport) -> None:
        while True:
            pipe.write(json.dumps(await self._outbox.get()).encode() + b"\n")

    def _deliver(self, line: bytes) -> None:
        try:
            message = json.loads(line)
            inbox = self._inboxes.get(message["id"], asyncio.Queue())
        except (ValueError, TypeError, KeyError):
            self._noise = line.decode(errors="replace")  # A warning, or the end of a traceback.
        else:
            inbox.put_nowait(message)
