"""The socket file of `serve`, and the lock that makes it the only one for its inventory."""

import asyncio
import contextlib
import fcntl
import os
import socket
import stat
from collections.abc import Callable

from killswitch.serve import wire
from killswitch.serve.web import SetupError


class Doorstep:
    """Listens where `halt` looks. The lock dies with the process, so a socket without one is stale."""

    def __init__(self, inventory_path: str, visitor: Callable[[], asyncio.Protocol]) -> None:
        self._inventory_path, self._visitor = inventory_path, visitor
        self._path = wire.address(inventory_path)
        self._held = contextlib.ExitStack()
        self._bound: os.stat_result | None = None

    async def open(self) -> None:
        """Listen, unless that is in order. Raises SetupError if another `serve` does, or OSError."""
        if self._is_bound():
            return
        self.close()
        with contextlib.ExitStack() as held:
            _make_private(os.path.dirname(self._path))
            self._lock(held)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path)
            listener = held.enter_context(socket.socket(socket.AF_UNIX))
            wire.reach(self._path, listener.bind)
            os.chmod(self._path, 0o600)
            server = await asyncio.get_running_loop().create_unix_server(self._visitor, sock=listener)
            held.callback(server.close)
            self._bound, self._held = os.stat(self._path), held.pop_all()

    def close(self) -> None:
        """Take no more requests. Those under way go on."""
        if self._is_bound():
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        self._bound = None
        self._held.close()

    def _is_bound(self) -> bool:
        try:
            return self._bound is not None and os.path.samestat(self._bound, os.stat(self._path))
        except OSError:
            return False

    def _lock(self, held: contextlib.ExitStack) -> None:
        lock = os.open(self._path.removesuffix(".sock") + ".lock", os.O_RDWR | os.O_CREAT, 0o600)
        held.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pid = os.read(lock, 20).decode(errors="replace").strip() or "unknown"
            raise SetupError(
                f"another `serve` (pid {pid}) already has {self._inventory_path}; stop that one first"
            ) from None
        with contextlib.suppress(OSError):  # The pid is a courtesy, which a full disk may refuse.
            os.ftruncate(lock, 0)
            os.write(lock, b"%d\n" % os.getpid())


def _make_private(folder: str) -> None:
    os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    found = os.lstat(folder)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise PermissionError(0, "it is not a folder of this user", folder)
    os.chmod(folder, 0o700)
