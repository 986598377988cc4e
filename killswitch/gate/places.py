"""Where the halts are without KILLSWITCH_DIR, as under an MCP client, which strips the environment."""

import os
import time

POINTERS = ("~/.config/killswitch/dir", "/etc/killswitch/dir")
FRESH_FOR = 1.0
_ANCESTORS = 16

_named = (float("-inf"), "")
_inherited: str | None = None


def named() -> str:
    """The folder that the first of the pointer files names, or "". Raises OSError."""
    global _named
    if (now := time.monotonic()) - _named[0] >= FRESH_FOR:
        _named = (now, next(filter(None, map(_read, POINTERS)), ""))
    return _named[1]


def _read(pointer: str) -> str:
    path = os.path.expanduser(pointer)
    if not os.path.lexists(path):
        return ""
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        return os.path.expanduser(file.readline().strip())


def inherited() -> str:
    """The KILLSWITCH_DIR of the nearest process above this one that has it and lets us see it, or ""."""
    global _inherited
    if _inherited is None:
        _inherited = _search(os.getppid(), _ANCESTORS)
    return _inherited


def _search(pid: int, depth: int) -> str:
    try:
        with open(f"/proc/{pid}/environ", "rb") as variables, open(f"/proc/{pid}/stat", "rb") as status:
            found = (b"\0" + variables.read()).partition(b"\0KILLSWITCH_DIR=")[2].partition(b"\0")[0]
            parent = int(status.read().rpartition(b")")[2].split()[1])
    except OSError:
        return ""
    return os.fsdecode(found) if found or not depth else _search(parent, depth - 1)
