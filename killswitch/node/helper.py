"""A node's session with its helper."""

import asyncio
import os
from collections.abc import Callable, Sequence

from killswitch.transport.messages import LAST_EVENT
from killswitch.transport.shell import ChildProcess

LOOK = 5.0
SECOND_PASS = 0.02
_REST = 1.5
"""As in serve/ahead.py."""

OnEvents = Callable[[bytes], None]


class HelperSession:
    """It starts the helper when that is needed, and again after an upgrade has ended it."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._process: ChildProcess | None = None
        self._open: dict[bytes, tuple[bytes, OnEvents, bool]] = {}
        self._reading: asyncio.Task[None] | None = None

    def send(self, nonce: bytes, line: bytes, on_events: OnEvents, again: bool = False) -> None:
        """Have `on_events` called with the request's events, up to its last."""
        self._open[nonce] = (line, on_events, again)
        self._tell(nonce + b"\t" + line)
        if line.startswith(b"halt\t"):
            asyncio.get_running_loop().call_later(SECOND_PASS, self._tell, b"ks_second_pass")

    async def look_ahead(self) -> None:
        """Keep the helper's look-ahead fresh, until cancelled."""
        while True:
            self._tell(b"ks_prime")
            if b"\tstale\t" in (said := await self._ask(b"check")):
                self._tell(b"ks_open_look")
                said += await self._ask(b"look")
                self._tell(b"ks_take_look")
            cost = sum(int(part.partition(b"\t")[0]) for part in said.split(b"\tcost\t")[1:])
            await asyncio.sleep(max(LOOK, _REST * cost))

    def close(self) -> None:
        """Hang up. Jobs that have arrived carry on."""
        self._open.clear()
        if self._process:
            self._process.close()

    async def _ask(self, line: bytes) -> bytes:
        said, ended = bytearray(), asyncio.Event()

        def take(events: bytes) -> None:
            said.extend(events)
            if LAST_EVENT.search(events):
                ended.set()

        self.send(os.urandom(6).hex().encode(), line, take)
        await ended.wait()
        return bytes(said)

    def _tell(self, line: bytes) -> None:
        if not self._process:
            self._process = ChildProcess(self._command, {"PATH": os.defpath}, "/")
            self._process.write(b'echo killswitch"-"ready\n')
            self._reading = asyncio.create_task(self._read(self._process))
        self._process.write(line + b"\n")

    async def _read(self, process: ChildProcess) -> None:
        rest = b""
        while chunk := await process.read():
            *lines, rest = (rest + chunk).split(b"\n")
            events: dict[bytes, bytes] = {}
            for line in lines:
                events[line[:12]] = events.get(line[:12], b"") + line + b"\n"
            for nonce in events.keys() & self._open.keys():
                self._open[nonce][1](events[nonce])
                if LAST_EVENT.search(events[nonce]):
                    del self._open[nonce]
        self._process, cut, self._open = None, self._open, {}
        for nonce, (line, on_events, again) in cut.items():
            if again:
                on_events(
                    refusal(nonce, f"its helper does not run ({process.explain()}); run killswitch install")
                )
            else:
                self.send(nonce, line, on_events, again=True)


def refusal(nonce: bytes, why: str) -> bytes:
    """The events with which a helper would refuse."""
    return b"%s\tdenied\t%s\t.\n%s\tend\t.\n" % (nonce, why.replace("%", "%25").encode(), nonce)
