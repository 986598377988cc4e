"""The gate's own folder, and writes to it that survive a crash and a crowd."""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator

PATIENCE = 10.0
"""Seconds to wait for another process's write."""
HOMELESS = "/var/tmp/killswitch-gate-"
_SPELLED_OUT = 100


def gate_dir() -> str:
    """The folder that holds this user's stops, locks and sessions."""
    chosen = os.environ.get("KILLSWITCH_GATE_DIR")
    folder = os.path.abspath(os.path.expanduser(chosen or "~/.local/state/killswitch/gate"))
    if chosen or os.access(folder, os.F_OK) or _can_make(folder):
        return folder
    # A user with no home could keep no stop. Anyone can take a name here, and so could lift them.
    spare = f"{HOMELESS}{os.geteuid()}"
    return spare if not exists(spare) or os.lstat(spare).st_uid == os.geteuid() else folder


def _can_make(path: str) -> bool:
    return os.access(path, os.W_OK) if os.access(path, os.F_OK) else _can_make(os.path.dirname(path))


def required(text: object, what: str) -> str:
    """`text`, if it can name something."""
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"{text!r} is no {what}; give a name that is not blank")
    return text


def file_name(name: str) -> str:
    """A safe file name for any text, which also keeps `A` and `a` apart on macOS."""
    data = name.encode(errors="surrogatepass")
    if len(data) <= _SPELLED_OUT:
        return data.hex()
    import hashlib  # Loading OpenSSL would be a fifth of the hook's time.

    return "sha256-" + hashlib.sha256(data).hexdigest()


def encode(**fields: object) -> bytes:
    """One versioned line of JSON."""
    return json.dumps({"version": 1, **fields}).encode() + b"\n"


def read(path: str) -> bytes | None:
    """The file's bytes, or None if there is no such file. A pipe under that name does not hang it."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    try:
        return os.read(descriptor, os.fstat(descriptor).st_size)
    finally:
        os.close(descriptor)


def exists(path: str) -> bool:
    """Like `os.path.lexists`, except that being unable to look is an error and not a no."""
    try:
        os.lstat(path)
    except FileNotFoundError:
        return False
    return True


def make_folder(path: str) -> None:
    """Private where it is new: reasons, questions and answers are not for other users."""
    if not os.path.isdir(path):
        make_folder(os.path.dirname(path))
        os.makedirs(path, 0o700, exist_ok=True)
        _sync_folder(path)


def replace(path: str, data: bytes) -> None:
    """Put `data` at `path` whole or not at all, and on the disk."""
    make_folder(os.path.dirname(path))
    draft = f"{path}.{os.urandom(6).hex()}.tmp"
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
    _sync_folder(path)


def touch(path: str) -> None:
    """Make sure that `path` exists. A full disk still takes an empty file."""
    make_folder(os.path.dirname(path))
    os.close(os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NONBLOCK, 0o666))
    _sync_folder(path)


def remove(path: str) -> bool:
    """False if there was nothing to remove."""
    try:
        os.unlink(path)
    except FileNotFoundError:
        return False
    _sync_folder(path)
    return True


def try_lock(descriptor: int) -> bool:
    """Take the file's lock if it is free. The kernel frees it when its holder dies."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Keep other threads and processes out. A holder that is frozen becomes an error, not a hang."""
    make_folder(os.path.dirname(path))
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
    try:
        give_up = time.monotonic() + PATIENCE
        while not try_lock(descriptor):
            if time.monotonic() > give_up:
                raise TimeoutError(f"{path} has been held for {PATIENCE:g}s; end the process that holds it")
            time.sleep(0.003)
        yield
    finally:
        # Closing would not do: a child forked meanwhile shares the lock.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _sync_folder(member: str) -> None:
    # The change is made by now. Some file systems cannot sync a folder, and that must not undo it.
    with contextlib.suppress(OSError):
        descriptor = os.open(os.path.dirname(member), os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
