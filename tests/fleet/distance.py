"""A server at a distance. Every packet to and from it is held back, so TCP's own round trips count too."""

import collections
import fcntl
import os
import select
import struct
import subprocess
import threading
import time

_TUNSETIFF, _PACKETS_ONLY = 0x400454CA, 0x1001


class Distant:
    """While open, `entry` reaches the server by another loopback address, `round_trip` seconds away.

    A packet to that address comes back with its two addresses swapped, which leaves its checksums right.
    """

    def __init__(self, server, round_trip):
        self.address, self._delay = server.address.replace("127.1.", "127.3."), round_trip / 2
        self.entry = {**server.entry, "address": self.address}
        self._device, name = os.open("/dev/net/tun", os.O_RDWR), f"far{server.number}"
        fcntl.ioctl(self._device, _TUNSETIFF, struct.pack("16sH", name.encode(), _PACKETS_ONLY))
        script = f"""
            echo 1 >/proc/sys/net/ipv4/conf/{name}/route_localnet
            echo 0 >/proc/sys/net/ipv4/conf/{name}/rp_filter
            ip link set {name} up
            ip address add {server.address}/32 dev {name}
            ip route add {self.address}/32 dev {name} src {server.address} table local"""
        subprocess.run(["sh", "-ec", script], check=True)
        with server.fleet.known_hosts.open("a") as known:
            known.write(f"{self.address} {server.fleet.host_key.with_suffix('.pub').read_text()}")
        self._stop = os.eventfd(0)
        self._thread = threading.Thread(target=self._carry, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        os.close(self._stop)
        os.close(self._device)

    def _carry(self):
        held = collections.deque()
        while True:
            wait = max(held[0][0] - time.monotonic(), 0) if held else None
            ready, _, _ = select.select([self._device, self._stop], [], [], wait)
            if self._stop in ready:
                return
            if ready and (packet := os.read(self._device, 65536))[0] >> 4 == 4:
                swapped = packet[:12] + packet[16:20] + packet[12:16] + packet[20:]
                held.append((time.monotonic() + self._delay, swapped))
            while held and held[0][0] <= time.monotonic():
                os.write(self._device, held.popleft()[1])
