"""Whether a turn's process is alive: it holds a file lock, which dies with it.

Every function here runs inside a transaction, so a look never collides with a turn that is starting.
"""

import os

from killswitch.gate import files

_held: dict[str, int] = {}


def _path(folder: str, session_id: str) -> str:
    return f"{folder}/running/{files.file_name(session_id)}"


def take(folder: str, session_id: str) -> bool:
    """False if another turn of the session is running."""
    path = _path(folder, session_id)
    files.make_folder(os.path.dirname(path))
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
    if not files.try_lock(descriptor):
        os.close(descriptor)
        return False
    _held[path] = descriptor
    return True


def release(folder: str, session_id: str) -> None:
    """Let the session take another turn."""
    path = _path(folder, session_id)
    if path in _held:
        try:
            files.remove(path)
        finally:
            os.close(_held.pop(path))


def alive(folder: str, session_id: str) -> bool:
    """Whether some process is in a turn of the session."""
    try:
        descriptor = os.open(_path(folder, session_id), os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        return not files.try_lock(descriptor)
    finally:
        os.close(descriptor)


def _after_fork() -> None:
    """A worker that outlives its parent must not keep the parent's turn looking alive."""
    while _held:
        os.close(_held.popitem()[1])


os.register_at_fork(after_in_child=_after_fork)
