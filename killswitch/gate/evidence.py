"""Proof that this process reads a folder's halts: one open descriptor on that folder.

An asset halt looks for it in /proc before it spares a daemon. Nothing is ever read through it, so a
stale one cannot hide a record.
"""

import _thread
import os

# O_PATH needs no read permission on the folder itself. macOS lacks it.
_FLAGS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY

_held: tuple[int, int, int] | None = None  # descriptor, inode, device
_changing = _thread.RLock()  # Re-entrant, because a signal handler may place an order too.


def keep(folder: str) -> None:
    """Hold a descriptor on what `folder` names now, and on nothing else."""
    held = _held
    try:
        if held:
            named, opened = os.stat(folder), os.fstat(held[0])
            if named.st_ino == opened.st_ino == held[1] and named.st_dev == opened.st_dev:
                return
    except OSError:
        pass
    _replace(folder)


def drop() -> None:
    """Give the evidence up."""
    global _held
    with _changing:
        held, _held = _held, None
        try:
            # A daemon that closed all its descriptors may have reused the number for a file of its own.
            if held and os.fstat(held[0])[1:3] == held[1:]:
                os.close(held[0])
        except OSError:
            pass


def _replace(folder: str) -> None:
    global _held
    with _changing:
        drop()
        try:
            descriptor = _open_above_stdio(folder)
        except OSError:
            return  # Without evidence an asset halt stops the daemon, which is the safe side.
        opened = os.fstat(descriptor)
        _held = (descriptor, opened.st_ino, opened.st_dev)


def _open_above_stdio(folder: str) -> int:
    """A daemon that has just closed 0, 1 and 2 counts on getting those numbers back."""
    import fcntl

    first = os.open(folder, _FLAGS)
    try:
        return fcntl.fcntl(first, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(first)


def _after_fork() -> None:
    """A child has proved nothing until it makes a check of its own."""
    global _changing
    _changing = _thread.RLock()
    drop()


os.register_at_fork(after_in_child=_after_fork)
