"""The STOP_ACK log: one JSON line for each stop. No check reads it, so its length costs nothing."""

import json
import os
from collections.abc import Iterator
from io import BufferedReader
from itertools import islice

from killswitch.gate import files

_BLOCK = 1 << 16


def append(path: str, line: bytes) -> None:
    """Add `line` and sync it. The caller holds the folder's lock."""
    files.touch(path)
    with open(path, "a+b") as log:
        size = log.seek(0, os.SEEK_END)
        torn = size and os.pread(log.fileno(), 1, size - 1) != b"\n"
        log.write(b"\n" + line if torn else line)
        log.flush()
        os.fsync(log.fileno())


def size(path: str) -> int:
    """Where the next line will start."""
    return os.path.getsize(path) if files.exists(path) else 0


def holds(path: str, line: bytes, start: int) -> bool:
    """Whether `line` was written at or after `start`."""
    if size(path) <= start:
        return False
    with open(path, "rb") as log:
        log.seek(start)
        return line in log


def last(path: str, limit: int) -> list[dict[str, object]]:
    """The last whole entries, oldest first."""
    if not files.exists(path):
        return []
    with open(path, "rb") as log:
        entries = filter(None, map(_entry, _lines_backwards(log)))
        return list(islice(entries, max(limit, 0)))[::-1]


def _lines_backwards(log: BufferedReader) -> Iterator[bytes]:
    end, unfinished = log.seek(0, os.SEEK_END), b""
    while end:
        start = log.seek(max(end - _BLOCK, 0))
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
