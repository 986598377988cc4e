"""One shell on one server, which runs any number of jobs side by side."""

import asyncio
import os
from collections.abc import Callable, Iterable

from killswitch.remote.events import NONCE_LENGTH, Event, Reader
from killswitch.remote.script import CORE, STANDBY, Job, frame, library, to_bytes
from killswitch.transport import Shell


class Cut(Exception):
    """The shell ended before the job did. The job may still be running there."""


class Session:
    """Sends each shell file once, and hands each event to the job whose nonce it carries."""

    def __init__(self, shell: Shell) -> None:
        self.shell = shell
        self._loaded: set[str] = set()
        self._jobs: dict[str, asyncio.Queue[Event | None]] = {}
        self.ended = asyncio.create_task(self._read())
        """Done once the shell has gone."""

    def load(self, needs: Iterable[str]) -> None:
        """Send the shell files that it does not have yet."""
        self._send(self._missing(needs))
        self._prime()

    async def run(self, job: Job, on_event: Callable[[Event], None]) -> str:
        """Run a job to its end marker and return "", or say why it stopped short."""
        nonce = os.urandom(NONCE_LENGTH // 2).hex()
        events = self._jobs[nonce] = asyncio.Queue()
        self._send(self._missing(job.needs) + to_bytes(frame(job.body, nonce, job.urgent)))
        try:
            while not (self.ended.done() and events.empty()) and (event := await events.get()):
                if event.name == "end":
                    return ""
                if event.name == "exit":
                    return f"the script broke off with status {event.padded(1)[0]}"
                on_event(event)
        finally:
            del self._jobs[nonce]
            if job.urgent:
                self._prime()
        raise Cut(self.shell.explain())

    def close(self) -> None:
        """Hang up. Jobs that have arrived carry on."""
        self.shell.close()

    def _send(self, script: bytes) -> None:
        # The jobs that are ready together go out together, with no other work between them.
        asyncio.get_running_loop().call_soon(self.shell.write, script)

    def _prime(self) -> None:
        if STANDBY in self._loaded:
            self._send(b"ks_prime\n")

    def _missing(self, needs: Iterable[str]) -> bytes:
        names = [name for name in dict.fromkeys((CORE, *needs)) if name not in self._loaded]
        self._loaded.update(names)
        return "".join(map(library, names)).encode()

    async def _read(self) -> None:
        reader = Reader()
        while chunk := await self.shell.read():
            for nonce, event in reader.feed(chunk):
                if nonce in self._jobs:
                    self._jobs[nonce].put_nowait(event)
        for events in self._jobs.values():
            events.put_nowait(None)
