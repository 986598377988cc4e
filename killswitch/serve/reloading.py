"""Notices that the inventory's file has changed."""

import os

from killswitch.inventory import Inventory, load
from killswitch.serve import web
from killswitch.threads import in_thread

_Mark = tuple[int, ...] | None


class Watch:
    """A file is read once it has stopped changing: half of an inventory can be a valid one."""

    def __init__(self, inventory: Inventory) -> None:
        self._path = inventory.path
        self._seen: _Mark = ()
        self._read: _Mark = ()

    async def look(self, current: Inventory, *, forced: bool) -> Inventory | None:
        """The new inventory, if there is one. Raises, once, for a file that will not do."""
        before, self._seen = self._seen, await in_thread(self._mark)
        if not forced and (self._seen != before or self._seen == self._read):
            return None
        self._read = self._seen
        inventory = await in_thread(lambda: load(self._path))
        if inventory.digest == current.digest:
            return None
        web.check(inventory)
        return inventory

    def _mark(self) -> _Mark:
        try:
            found = os.stat(self._path)
        except OSError:
            return None
        return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
