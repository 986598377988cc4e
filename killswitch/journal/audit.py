"""The audit log: one JSON object a line, only ever appended to."""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, BinaryIO

FILE = "audit.jsonl"
VERSION = 1
LOCK_WAIT = 0.25
_BLOCK = 1 << 18

Entry = dict[str, Any]


def render(event: str, inventory: str, fields: Entry) -> bytes:
    """One line of the log."""
    at = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    head = {"version": VERSION, "at": at, "event": event, "inventory": inventory}
    entry = head | {key: value for key, value in fields.items() if key not in head}
    return f"{json.dumps(entry, default=_plain, skipkeys=True)}\n".encode()


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value.to_dict() if hasattr(value, "to_dict") else str(value)


def append(folder: str, lines: bytes) -> None:
    """Add whole lines in one write, after ending any line that a crash left torn."""
    with _locked(folder, os.O_CREAT) as log:
        size = os.lseek(log, 0, os.SEEK_END)
        if size and os.pread(log, 1, size - 1) != b"\n":
            lines = b"\n" + lines
        if os.write(log, lines) < len(lines):
            raise OSError("the disk is full")


def move(source: str, folder: str) -> None:
    """Empty the log in the folder `source` onto the end of the one in `folder`."""
    with _locked(source, 0) as log:
        if lines := os.pread(log, os.fstat(log).st_size, 0):
            append(folder, lines)
            os.ftruncate(log, 0)  # Not unlinked: another run may have it open.


@contextlib.contextmanager
def _locked(folder: str, flags: int) -> Iterator[int]:
    """The log, locked if that is quick. An append is whole even without the lock."""
    log = os.open(os.path.join(folder, FILE), os.O_RDWR | os.O_APPEND | flags, 0o600)
    try:
        until = time.monotonic() + LOCK_WAIT
        while _is_busy(log) and time.monotonic() < until:
            time.sleep(0.002)
        yield log
    finally:
        os.close(log)


def _is_busy(log: int) -> bool:
    try:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)  # Some network disks have no locks at all.
    return False


def newest_first(folder: str, halt_id: str | None) -> Iterator[Entry]:
    """The log's entries, or those that applied or released one halt. Torn lines are skipped."""
    with open(os.path.join(folder, FILE), "rb", opener=_open_now) as log:
        for line in _lines_backwards(log):
            entry = _parse(line)
            if entry and (halt_id is None or _concerns(entry, halt_id)):
                yield entry


def _open_now(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def _lines_backwards(log: BinaryIO) -> Iterator[bytes]:
    end, rest = log.seek(0, os.SEEK_END), b""
    while end:
        start = log.seek(max(0, end - max(_BLOCK, len(rest))))
        rest, *lines = (log.read(end - start) + rest).split(b"\n")
        yield from reversed(lines)
        end = start
    yield rest


def _parse(line: bytes) -> Entry | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) and isinstance(entry.get("at"), str) else None


def _concerns(entry: Entry, halt_id: str) -> bool:
    released = entry.get("released")
    return entry.get("halt_id") == halt_id or (isinstance(released, list) and halt_id in released)
