"""What the controller keeps of each inventory: its last valid bytes, and the Inventory made from them.

No trouble here is an error: the file is then read in full.
"""

import contextlib
import hashlib
import os
import pickle
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from killswitch.inventory.root import Inventory
from killswitch.private import PrivateFile

_FORMAT = b"killswitch inventory cache 1\n"


class Kept(NamedTuple):
    data: bytes
    saved: float


class Copies:
    """The two files for the inventory at one path."""

    def __init__(self, path: Path) -> None:
        self._path = os.fsencode(path)
        self._good, self._cache = PrivateFile(path, "last-good.yaml"), PrivateFile(path, "cache")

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
            self._good.write(data)
            body = pickle.dumps(inventory)
            self._cache.write(self._seal(data, body) + body)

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


def _read(file: PrivateFile) -> Kept | None:
    found = file.read()
    return Kept(*found) if found else None
