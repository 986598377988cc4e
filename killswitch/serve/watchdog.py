"""Tells systemd that `serve` is ready and alive. It is one datagram, and the bindings need a C library."""

import asyncio
import contextlib
import os
import socket


class Watchdog:
    """It takes its variables out of the environment, so that no hook or resumed daemon speaks for `serve`."""

    def __init__(self) -> None:
        address, period = os.environ.pop("NOTIFY_SOCKET", ""), os.environ.pop("WATCHDOG_USEC", "")
        os.environ.pop("WATCHDOG_PID", None)
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._pause = int(period) / 4e6 if period.isdecimal() else 0.0

    async def run(self) -> None:
        """Say that it is ready, and then that it is alive for as long as the event loop turns."""
        self._send(b"READY=1")
        while self._pause:
            await asyncio.sleep(self._pause)
            self._send(b"WATCHDOG=1")

    def _send(self, state: bytes) -> None:
        if self._address:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(state, socket.MSG_DONTWAIT, self._address)
