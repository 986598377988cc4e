"""Accepting connections, so that clients who prove nothing cannot crowd out one that does.

A connection is on probation until its request is authenticated, and again after the answer. When
room runs out, the one that has waited longest goes: a real sender needs only milliseconds.
This accepts by itself because asyncio's server hides a connection until its TLS handshake ends.
"""

import asyncio
import contextlib
import resource
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from killswitch.inventory.sections.serve import Address

_MOST_CONNECTIONS = 256
_MOST_UNPROVEN_BYTES = 16 * 1024 * 1024
_PROBATION = 15.0


def listening(address: Address) -> socket.socket:
    """A bound socket. Raises OSError."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    listener = socket.create_server(address, family=family, backlog=1024)
    listener.setblocking(False)
    return listener


@dataclass(eq=False, slots=True)
class Visitor:
    """One connection."""

    socket: socket.socket
    since: float
    trusted: bool = False
    unproven_bytes: int = 0
    transport: asyncio.Transport | None = None


class Door:
    """The connections of one listening socket."""

    def __init__(self) -> None:
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # The rest are for SSH: a flood here must not cost a halt its servers.
        self._room = _MOST_CONNECTIONS if descriptors < 0 else min(_MOST_CONNECTIONS, descriptors // 4)
        self._visitors: dict[int, Visitor] = {}
        self._greetings: set[asyncio.Task[None]] = set()

    async def admit(
        self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        """Accept until cancelled."""
        loop = asyncio.get_running_loop()
        knock = asyncio.Event()
        loop.add_reader(listener, knock.set)
        sweeper = asyncio.create_task(self._sweep())
        try:
            while await knock.wait():
                knock.clear()
                try:
                    # A few at a time, so that each is heard before enough others come to push it out.
                    for _ in range(max(1, self._room // 32)):
                        self._welcome(listener.accept()[0], protocol, tls)
                except BlockingIOError:
                    pass
                except OSError:  # Out of descriptors, most likely.
                    self._evict_oldest()
                    await asyncio.sleep(0.01)
        finally:
            loop.remove_reader(listener)
            sweeper.cancel()

    async def clear(self, *, trusted_too: bool) -> None:
        """Drop connections, without waiting for their clients."""
        for visitor in list(self._visitors.values()):
            if trusted_too or not visitor.trusted:
                self._evict(visitor)
        await asyncio.gather(*self._greetings)
        await asyncio.sleep(0)

    def visitor(self, transport: asyncio.BaseTransport | None) -> Visitor | None:
        """Whose connection this is, unless it has gone."""
        end = transport.get_extra_info("socket") if transport else None
        return self._visitors.get(end.fileno()) if end else None

    @contextlib.contextmanager
    def trusting(self, visitor: Visitor | None) -> Iterator[None]:
        """Keep the connection for as long as the block runs."""
        if visitor:
            visitor.trusted, visitor.unproven_bytes = True, 0
        try:
            yield
        finally:
            if visitor:
                visitor.trusted, visitor.since = False, time.monotonic()

    def weigh(self, visitor: Visitor | None, size: int) -> None:
        """Note how much body is held for a signature that is not checked yet. The heaviest goes first."""
        if visitor:
            visitor.unproven_bytes = size
        if size and sum(one.unproven_bytes for one in self._visitors.values()) > _MOST_UNPROVEN_BYTES:
            self._evict(max(self._visitors.values(), key=lambda one: one.unproven_bytes))

    def _welcome(
        self, end: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        if len(self._visitors) >= self._room:
            self._visitors = {fd: one for fd, one in self._visitors.items() if one.socket.fileno() >= 0}
        if len(self._visitors) >= self._room:
            self._evict_oldest()
        visitor = self._visitors[end.fileno()] = Visitor(end, time.monotonic())
        greeting = asyncio.create_task(self._greet(visitor, protocol, tls))
        self._greetings.add(greeting)
        greeting.add_done_callback(self._greetings.discard)

    async def _greet(
        self, visitor: Visitor, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        loop = asyncio.get_running_loop()
        try:
            visitor.transport, _ = await loop.connect_accepted_socket(protocol, visitor.socket, ssl=tls)
        except OSError:
            return  # asyncio closes the socket of a failed handshake.

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_PROBATION / 5)
            for visitor in list(self._visitors.values()):
                if not visitor.trusted and time.monotonic() - visitor.since > _PROBATION:
                    self._evict(visitor)

    def _evict_oldest(self) -> None:
        if waiting := [visitor for visitor in self._visitors.values() if not visitor.trusted]:
            self._evict(min(waiting, key=lambda visitor: visitor.since))

    def _evict(self, visitor: Visitor) -> None:
        self._visitors = {fd: one for fd, one in self._visitors.items() if one is not visitor}
        with contextlib.suppress(OSError):
            visitor.socket.shutdown(socket.SHUT_RDWR)  # This ends a handshake too.
        if visitor.transport and visitor.socket.fileno() >= 0:
            visitor.transport.abort()
