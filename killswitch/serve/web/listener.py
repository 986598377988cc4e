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

MOST_CONNECTIONS = 256
MOST_UNPROVEN_BYTES = 16 * 1024 * 1024
PROBATION = 15.0


def listening(address: Address) -> socket.socket:
    """A bound socket. Raises OSError."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    listener = socket.create_server(address, family=family, backlog=1024)
    listener.setblocking(False)
    return listener


@dataclass(eq=False, slots=True)
class Peer:
    """One connection."""

    socket: socket.socket
    since: float
    trusted: bool = False
    unproven_bytes: int = 0
    transport: asyncio.Transport | None = None


class Listener:
    """The connections of one listening socket."""

    def __init__(self) -> None:
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # The rest are for SSH: a flood here must not cost a halt its servers.
        self._room = MOST_CONNECTIONS if descriptors < 0 else min(MOST_CONNECTIONS, descriptors // 4)
        self._peers: dict[int, Peer] = {}
        self._handshakes: set[asyncio.Task[None]] = set()

    async def accept(
        self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        """Accept until cancelled."""
        loop = asyncio.get_running_loop()
        pending = asyncio.Event()
        loop.add_reader(listener, pending.set)
        sweeper = asyncio.create_task(self._sweep())
        try:
            while await pending.wait():
                pending.clear()
                try:
                    # A few at a time, so that each is heard before enough others come to push it out.
                    for _ in range(max(1, self._room // 32)):
                        self._take(listener.accept()[0], protocol, tls)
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
        for peer in list(self._peers.values()):
            if trusted_too or not peer.trusted:
                self._evict(peer)
        await asyncio.gather(*self._handshakes)
        await asyncio.sleep(0)

    def peer(self, transport: asyncio.BaseTransport | None) -> Peer | None:
        """Whose connection this is, unless it has gone."""
        end = transport.get_extra_info("socket") if transport else None
        return self._peers.get(end.fileno()) if end else None

    @contextlib.contextmanager
    def trusting(self, peer: Peer | None) -> Iterator[None]:
        """Keep the connection for as long as the block runs."""
        if peer:
            peer.trusted, peer.unproven_bytes = True, 0
        try:
            yield
        finally:
            if peer:
                peer.trusted, peer.since = False, time.monotonic()

    def weigh(self, peer: Peer | None, size: int) -> None:
        """Note how much body is held for a signature that is not checked yet. The heaviest goes first."""
        if peer:
            peer.unproven_bytes = size
        if size and sum(one.unproven_bytes for one in self._peers.values()) > MOST_UNPROVEN_BYTES:
            self._evict(max(self._peers.values(), key=lambda one: one.unproven_bytes))

    def _take(
        self, end: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        if len(self._peers) >= self._room:
            self._peers = {fd: one for fd, one in self._peers.items() if one.socket.fileno() >= 0}
        if len(self._peers) >= self._room:
            self._evict_oldest()
        peer = self._peers[end.fileno()] = Peer(end, time.monotonic())
        handshake = asyncio.create_task(self._shake_hands(peer, protocol, tls))
        self._handshakes.add(handshake)
        handshake.add_done_callback(self._handshakes.discard)

    async def _shake_hands(
        self, peer: Peer, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        loop = asyncio.get_running_loop()
        try:
            peer.transport, _ = await loop.connect_accepted_socket(protocol, peer.socket, ssl=tls)
        except OSError:
            return  # asyncio closes the socket of a failed handshake.

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(PROBATION / 5)
            for peer in list(self._peers.values()):
                if not peer.trusted and time.monotonic() - peer.since > PROBATION:
                    self._evict(peer)

    def _evict_oldest(self) -> None:
        if waiting := [peer for peer in self._peers.values() if not peer.trusted]:
            self._evict(min(waiting, key=lambda peer: peer.since))

    def _evict(self, peer: Peer) -> None:
        self._peers = {fd: one for fd, one in self._peers.items() if one is not peer}
        with contextlib.suppress(OSError):
            peer.socket.shutdown(socket.SHUT_RDWR)  # This ends a handshake too.
        if peer.transport and peer.socket.fileno() >= 0:
            peer.transport.abort()
