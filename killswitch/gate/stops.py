"""Which sessions are stopped, and who descends from whom.

A stop is a file in `stops/`. That it exists is all that counts, so no damage to it can lift the stop.
A check looks up the session's ancestors, so a child born during a stop cannot slip past it.
"""

import json
import os
from collections import namedtuple
from collections.abc import Iterator
from io import BufferedReader
from itertools import islice

from killswitch.gate import files
from killswitch.gate.errors import StopInterrupt

DEEPEST = 50
CACHED = 4096

BLOCK = 1 << 16


class StopAck(namedtuple("StopAck", "source session_id reason timestamp")):
    """One stop of one session, as the STOP_ACK log has it."""

    source: str
    session_id: str
    reason: str
    timestamp: str


class Stops:
    """The stop state in one folder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._chains: dict[str, list[str]] = {}  # A session's ancestors never change once it has any.

    def marker(self, session_id: str) -> str:
        """The file that stops this session."""
        return f"{self._folder}/stops/{files.file_name(session_id)}"

    def find(self, session_id: str) -> StopInterrupt | None:
        """The stop that applies, the session's own first. Raises if the state cannot be read."""
        name = files.file_name(session_id)
        if files.exists(marker := f"{self._folder}/stops/{name}"):
            return _interrupt(marker, f"session {session_id} stopped")
        for ancestor in self._ancestors(name):
            if files.exists(marker := self.marker(ancestor)):
                return _interrupt(marker, f"session {session_id} stopped with its ancestor {ancestor}")
        return None

    def link(self, child: str, parent: str) -> None:
        """From now on a stop of `parent`, or of its ancestors, stops `child`."""
        chain = [parent, *self._ancestors(files.file_name(parent))]
        if len(chain) > DEEPEST:
            raise ValueError(f"sessions nest more than {DEEPEST} deep; look for an agent that spawns itself")
        files.replace(f"{self._folder}/parents/{files.file_name(child)}", files.encode(ancestors=chain))

    def stopped(self) -> list[str]:
        """The sessions that have a stop of their own, as far as their files still say."""
        folder = f"{self._folder}/stops"
        names = os.listdir(folder) if files.exists(folder) else []
        acks = (_read_ack(f"{folder}/{name}") for name in names if not name.endswith(".tmp"))
        return [ack.session_id for ack in acks if ack]

    def _ancestors(self, name: str) -> list[str]:
        if chain := self._chains.get(name):
            return chain
        path = f"{self._folder}/parents/{name}"
        data = files.read(path)
        if data is None:
            return []
        if len(self._chains) >= CACHED:
            self._chains.clear()
        chain = self._chains[name] = _parse_chain(path, data)
        return chain


def _parse_chain(path: str, data: bytes) -> list[str]:
    try:
        match json.loads(data):
            case {"version": 1, "ancestors": [_, *_] as chain}:
                return [files.required(ancestor, "session id") for ancestor in chain]
    except (ValueError, RecursionError):
        pass
    raise ValueError(f"{path} is damaged")


def _read_ack(marker: str) -> StopAck | None:
    try:
        fields = json.loads(files.read(marker) or b"")
        return StopAck(*(str(fields[name]) for name in StopAck._fields))
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def _interrupt(marker: str, what: str) -> StopInterrupt:
    ack = _read_ack(marker) or StopAck("", "", f"the details in {marker} cannot be read", "")
    return StopInterrupt(ack.reason, ack.source, ack.timestamp).about(what)


def append_ack(path: str, line: bytes) -> None:
    """Add `line` and sync it. The caller holds the folder's lock."""
    files.touch(path)
    with open(path, "a+b") as log:
        size = log.seek(0, os.SEEK_END)
        torn = size and os.pread(log.fileno(), 1, size - 1) != b"\n"
        log.write(b"\n" + line if torn else line)
        log.flush()
        os.fsync(log.fileno())


def ack_log_size(path: str) -> int:
    """Where the next line will start."""
    return os.path.getsize(path) if files.exists(path) else 0


def ack_log_holds(path: str, line: bytes, start: int) -> bool:
    """Whether `line` was written at or after `start`."""
    if ack_log_size(path) <= start:
        return False
    with open(path, "rb") as log:
        log.seek(start)
        return line in log


def last_acks(path: str, limit: int) -> list[dict[str, object]]:
    """The last whole entries, oldest first."""
    if not files.exists(path):
        return []
    with open(path, "rb") as log:
        entries = filter(None, map(_entry, _lines_backwards(log)))
        return list(islice(entries, max(limit, 0)))[::-1]


def _lines_backwards(log: BufferedReader) -> Iterator[bytes]:
    end, unfinished = log.seek(0, os.SEEK_END), b""
    while end:
        start = log.seek(max(end - BLOCK, 0))
        unfinished, *lines = (log.read(end - start) + unfinished).split(b"\n")
        yield from reversed(lines)
        end = start
    yield unfinished


def _entry(line: bytes) -> dict[str, object] | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) else None
