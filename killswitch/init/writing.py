"""Where a new inventory goes, and putting it there without harming what exists."""

import os
from collections.abc import Iterator
from pathlib import Path

from killswitch.inventory.discovery import absolute, find
from killswitch.model import UsageError
from killswitch.paths import PLACES, VARIABLE


def destination(asked: str | None) -> Path:
    return absolute(asked or os.environ.get(VARIABLE) or PLACES[-1])


def ensure_free(path: Path) -> None:
    """Raises UsageError, before anyone has typed a PIN for nothing."""
    if os.path.lexists(path):
        raise UsageError(f"{path} exists, and init never overwrites; edit it, or name a new file with -i")


def create(path: Path, text: str) -> None:
    """Write the whole file or none of it. It is private, since a short PIN can be guessed from its hash."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with open(descriptor, "wb") as file:
                file.write(text.encode())
        except OSError:
            path.unlink()
            raise
    except OSError as error:
        ensure_free(path)
        raise UsageError(f"{path} cannot be written ({error.strerror}); name another place with -i") from None


def shadowing(path: Path, asked: str | None) -> Iterator[str]:
    """A warning if plain commands would use another inventory than the new one."""
    if not asked and (used := find(None)[0]) != path:
        yield f"commands will use {used} instead, unless you pass -i"
