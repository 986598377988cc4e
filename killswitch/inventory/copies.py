"""What the controller keeps of each inventory: its last valid bytes, and the Inventory made from them.

Both can hold commands that a halt runs as root, so they count only if nobody else could have
written them. No trouble here is an error: the file is then read in full.
"""

import contextlib
import hashlib
import os
import pickle
import stat
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from killswitch.inventory.root import Inventory
from killswitch.paths import state_root

_FORMAT = b"killswitch inventory cache 1\n"


class Kept(NamedTuple):
    data: bytes
    saved: float


class Copies:
    """The two files for the inventory at one path."""

    def __init__(self, path: Path) -> None:
        self._path = os.fsencode(path)
        stem = hashlib.sha256(os.fsencode(os.path.normpath(path))).hexdigest()[:32]
        self._good, self._cache = f"{stem}.last-good.yaml", f"{stem}.cache"

    def last_good(self) -> Kept | None:
        return _read(self._good)

    def cached(self, data: bytes) -> Inventory | None:
        """What `keep` was given for these bytes, if nothing that it depends on has changed."""
        kept = _read(self._cache)
        with contextlib.suppress(Exception):  # Unpickling can raise anything.
            if kept:
                seal, body = kept.data[: len(_FORMAT) + 32], kept.data[len(_FORMAT) + 32 :]
                if seal == self._seal(data, body) and isinstance(found := pickle.loads(body), Inventory):
                    return found
        return None

    def keep(self, data: bytes, inventory: Inventory) -> None:
        # In this order, a hit in the cache means that the last good copy was written too.
        with contextlib.suppress(OSError):
            os.makedirs(state_root(), mode=0o700, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.mkdir(_folder_path(), mode=0o700)
            _write(self._good, data)
            body = pickle.dumps(inventory)
            _write(self._cache, self._seal(data, body) + body)

    def _seal(self, data: bytes, body: bytes) -> bytes:
        """Covers all that validation reads, `local` and `~` included, and the body: a crash can tear it."""
        here = (os.uname().nodename, os.path.expanduser("~"), sys.version)
        parts = (data, body, self._path, _code(), *map(os.fsencode, here))
        return _FORMAT + hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


@cache
def _code() -> bytes:
    """The source that validates, so that an upgrade reads the file again."""
    package = Path(__file__).parent
    sources = (*package.glob("*.py"), *package.glob("sections/*.py"), *package.parent.glob("*.py"))
    return b"".join(source.read_bytes() for source in sorted(sources))


def _folder_path() -> str:
    return os.path.join(state_root(), ".inventories")


@contextlib.contextmanager
def _folder() -> Iterator[int]:
    descriptor = os.open(_folder_path(), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if not _ours(os.fstat(descriptor)):
            raise PermissionError(_folder_path())
        yield descriptor
    finally:
        os.close(descriptor)


def _ours(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _read(name: str) -> Kept | None:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with (
        contextlib.suppress(OSError),
        _folder() as folder,
        open(os.open(name, flags, dir_fd=folder), "rb") as file,
    ):
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and _ours(status):
            return Kept(file.read(), status.st_mtime)
    return None


def _write(name: str, data: bytes) -> None:
    draft = f"{name}.{os.urandom(6).hex()}"
    with _folder() as folder:
        try:
            with open(
                os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb"
            ) as file:
                file.write(data)
            os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=folder)
