"""Reading an inventory: from the cache if the file is unchanged, else in full."""

import dataclasses
import os
import time
from pathlib import Path

from killswitch.inventory import limits
from killswitch.inventory.copies import Copies
from killswitch.inventory.discovery import absolute
from killswitch.inventory.errors import InventoryError, Problem
from killswitch.inventory.root import Inventory


def load(path: str | os.PathLike[str], *, last_good: bool = False) -> Inventory:
    """The inventory at `path`, or InventoryError.

    With `last_good`, a file that is broken or gone gives its last valid contents, with a warning.
    """
    path = absolute(path)
    try:
        return _current(path)
    except InventoryError as error:
        if not last_good:
            raise
        return _last_good(path, error)


def has_last_good(path: str | os.PathLike[str]) -> bool:
    """Whether `last_good` has something to fall back on."""
    return Copies(absolute(path)).last_good() is not None


def _current(path: Path) -> Inventory:
    data, copies = _read(path), Copies(path)
    if (inventory := copies.cached(data)) is None:
        inventory = _validate(data, path)
        copies.keep(data, inventory)
    return inventory


def _last_good(path: Path, error: InventoryError) -> Inventory:
    copies = Copies(path)
    if (kept := copies.last_good()) is None:
        message = "this user has no last good copy of it on this machine; mend the file"
        raise InventoryError([*error.problems, Problem(str(path), 0, "", message)]) from None
    inventory = copies.cached(kept.data) or _validate(kept.data, path)
    saved = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(kept.saved))
    warning = (
        f"the file is unusable, so this is its last good copy, from {saved}; later changes are not in it"
    )
    return dataclasses.replace(
        inventory, warnings=(str(Problem(str(path), 0, "", warning)), *inventory.warnings)
    )


def _read(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(limits.BYTES + 1)
    except FileNotFoundError:
        message = "there is no such file; check the path, or write one with `killswitch init`"
    except IsADirectoryError:
        message = "this is a folder; name the YAML file in it"
    except OSError as error:
        message = f"it cannot be read ({error.strerror}); check its owner and mode"
    raise InventoryError([Problem(str(path), 0, "", message)])


def _validate(data: bytes, path: Path) -> Inventory:
    from killswitch.inventory.validating import validate

    return validate(data, path)
