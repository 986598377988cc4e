"""What the controller keeps beside each inventory to start quickly.

These files can hold commands that a halt runs as root, so they count only if nobody else could
have written them.
"""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator

from killswitch.paths import state_root


class PrivateFile:
    """One such file for the inventory at an absolute path."""

    def __init__(self, inventory_path: str | os.PathLike[str], suffix: str) -> None:
        stem = hashlib.sha256(os.fsencode(os.path.normpath(inventory_path))).hexdigest()[:32]
        self._name = f"{stem}.{suffix}"

    def read(self) -> tuple[bytes, float] | None:
        """Its bytes and when they were written, or None after any trouble."""
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with (
            contextlib.suppress(OSError),
            _folder() as folder,
            open(os.open(self._name, flags, dir_fd=folder), "rb") as file,
        ):
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode) and _ours(status):
                return file.read(), status.st_mtime
        return None

    def write(self, data: bytes) -> None:
        """Replace it whole. Raises OSError."""
        os.makedirs(state_root(), mode=0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mkdir(_folder_path(), mode=0o700)
        draft = f"{self._name}.{os.urandom(6).hex()}"
        with _folder() as folder:
            try:
                with open(
                    os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb"
                ) as file:
                    file.write(data)
                os.replace(draft, self._name, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)


def _folder_path() -> str:
    return os.path.join(state_root(), ".inventories")


@contextlib.contextmanager
def _folder() -> Iterator[int]:
    descriptor = os.open(_folder_path(), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if not _ours(os.fstat(descriptor)):
            raise PermissionError(_folder_path())
        yield descriptor
    finally:
        os.close(descriptor)


def _ours(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
