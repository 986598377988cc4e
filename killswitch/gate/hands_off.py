"""Hands-off locks: entities that no agent may touch for a while, kept in one JSON file."""

import json
import os
import time
from collections import namedtuple
from collections.abc import Iterable

from killswitch.gate import files

LONGEST = 100 * 365 * 86400
_FAR_FUTURE = 1e11
SETTLED = 2.0


class HandsOffEntry(namedtuple("HandsOffEntry", "entity reason locked_at locked_until")):
    """One lock. Its times are seconds since the epoch."""

    entity: str
    reason: str
    locked_at: float
    locked_until: float


Locks = dict[str, HandsOffEntry]


def new_entry(entity: str, reason: str, lock_seconds: float) -> HandsOffEntry:
    """A lock that starts now."""
    if not 0 <= lock_seconds <= LONGEST:
        raise ValueError(f"lock_seconds is {lock_seconds!r}; give from 0 seconds up to 100 years")
    start = time.time()
    return HandsOffEntry(files.required(entity, "entity"), str(reason), start, start + lock_seconds)


class LockRegistry:
    """The locks in one file. A file that cannot be opened raises OSError, and is left as it is."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._known: tuple[object, bytes | None, Locks] = (None, None, {})

    def find(self, entity: str) -> HandsOffEntry | None:
        """The lock on `entity`, unless it has expired."""
        entry = self._locks().get(_key(entity))
        return entry if entry and entry.locked_until > time.time() else None

    def active(self) -> list[HandsOffEntry]:
        """Every lock that has not expired."""
        return list(_unexpired(self._locks()).values())

    def add(self, entry: HandsOffEntry) -> HandsOffEntry:
        """Store `entry` and return it. It never shortens a lock that is already there."""
        with files.locked(self.path + ".lock"):
            locks = _unexpired(self._load())
            earlier = locks.get(_key(entry.entity), entry)
            entry = entry._replace(locked_until=max(entry.locked_until, earlier.locked_until))
            self._save({**locks, _key(entry.entity): entry}.values())
        return entry

    def remove(self, entity: str) -> bool:
        """False if it was not locked."""
        with files.locked(self.path + ".lock"):
            locks = _unexpired(self._load())
            if removed := locks.pop(_key(entity), None):
                self._save(locks.values())
        return bool(removed)

    def kept_aside(self) -> list[str]:
        """Damaged copies that nobody has dealt with."""
        import glob

        return sorted(glob.glob(glob.escape(self.path) + ".damaged-*"))

    def _locks(self) -> Locks:
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            return {}
        stamp = (status.st_ino, status.st_ctime_ns, status.st_size)
        known_stamp, known_data, locks = self._known
        if stamp == known_stamp:
            return locks
        # Two writes within one tick of the file system's clock can share a stamp, so only an old one is kept.
        settled = time.time() - status.st_ctime > SETTLED
        data = files.read(self.path)
        if data != known_data:
            try:
                locks = self._parse(data)
            except ValueError:
                with files.locked(self.path + ".lock"):
                    return self._load()
        self._known = (stamp if settled else None, data, locks)
        return locks

    def _load(self) -> Locks:
        """The file as it is now. The caller holds its lock, so a sound successor is never moved aside."""
        try:
            return self._parse(files.read(self.path))
        except ValueError as error:
            self._keep_aside(error)
            return {}

    def _parse(self, data: bytes | None) -> Locks:
        if data is None:
            return {}
        try:
            document = json.loads(data)
            if document["version"] > 1:
                raise OSError(f"{self.path} was written by a newer killswitch; upgrade this one")
            entries = [_entry(**fields) for fields in document["locks"]]
        except (LookupError, TypeError, RecursionError, OverflowError) as error:
            raise ValueError("not a registry of locks") from error
        return {_key(entry.entity): entry for entry in entries}

    def _save(self, entries: Iterable[HandsOffEntry]) -> None:
        files.replace(self.path, files.encode(locks=[entry._asdict() for entry in entries]))

    def _keep_aside(self, error: ValueError) -> None:
        import logging

        aside = f"{self.path}.damaged-{time.time_ns()}"
        os.rename(self.path, aside)
        logging.getLogger("killswitch.gate").error(
            "killswitch: ALL HANDS-OFF LOCKS ARE LOST. %s is damaged (%s) and is now %s. Add them again.",
            *(self.path, error, aside),
        )
        self._save([])


def _entry(
    entity: str, locked_at: float, locked_until: float, reason: str = "", **_: object
) -> HandsOffEntry:
    if not all(0 <= float(at) < _FAR_FUTURE for at in (locked_at, locked_until)):
        raise ValueError("a lock's time is out of range")
    return HandsOffEntry(files.required(entity, "entity"), str(reason), float(locked_at), float(locked_until))


def _key(entity: str) -> str:
    """A lock typed as `ACME ` must not miss `acme`."""
    return entity.strip().casefold()


def _unexpired(locks: Locks) -> Locks:
    now = time.time()
    return {key: entry for key, entry in locks.items() if entry.locked_until > now}
