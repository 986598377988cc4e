"""Which sessions have asked this gate lately, so that an operator can find one and a typo shows.

Nothing here decides a check, and no failure here fails one.
"""

import contextlib
import json
import os
import sys
import time

from killswitch.gate import files

KEPT_DAYS = 7
_EVERY = 60.0
CACHED = 4096

_noted: dict[tuple[str, str], float] = {}


def note(folder: str, session_id: str) -> None:
    """Record that the session asked, at most once a minute."""
    now = time.monotonic()
    if now < _noted.get((folder, session_id), now):
        return
    if len(_noted) >= CACHED:
        _noted.clear()
    _noted[folder, session_id] = now + _EVERY
    with contextlib.suppress(OSError):
        _write(folder, session_id)


def recent(folder: str) -> dict[str, float]:
    """When each session last asked, in seconds since the epoch."""
    import glob

    seen = {}
    for path in sorted(glob.glob(glob.escape(folder) + "/seen/*/*")):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            session_id = json.loads(files.read(path) or b"")["session_id"]
            seen[files.required(session_id, "session id")] = os.path.getmtime(path)
    return seen


def _write(folder: str, session_id: str) -> None:
    today = f"{folder}/seen/{_day(0)}"
    if not os.path.isdir(today):
        files.make_folder(today)
        _forget_old(folder)
    path = f"{today}/{files.file_name(session_id)}"
    if os.path.exists(path) and os.path.getsize(path):
        os.utime(path)
        return
    with open(path, "wb") as file:
        file.write(files.encode(session_id=session_id))
    # `killswitch agent --server` runs this Python, so the server needs nothing that the agent lacks.
    interpreter = b"1\n" + os.fsencode(sys.executable or "") + b"\n"
    if files.read(f"{folder}/interpreter") != interpreter:
        files.replace(f"{folder}/interpreter", interpreter)


def _forget_old(folder: str) -> None:
    import shutil

    for day in os.listdir(f"{folder}/seen"):
        if day < _day(KEPT_DAYS):
            shutil.rmtree(f"{folder}/seen/{day}", ignore_errors=True)


def _day(ago: int) -> str:
    return time.strftime("%Y%m%d", time.gmtime(time.time() - ago * 86400))
