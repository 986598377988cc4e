"""Which file is the inventory."""

import os
from pathlib import Path

from killswitch.inventory.errors import InventoryError, Problem
from killswitch.paths import PLACES, VARIABLE


def find(path: str | os.PathLike[str] | None = None) -> tuple[Path, list[Path]]:
    """The inventory to use, and the others that it shadows.

    A path that was asked for is returned even if it is missing: falling back would halt another fleet.
    """
    if path is not None and not os.fspath(path):
        raise InventoryError(
            [Problem("-i", 0, "", "the inventory's path is empty; give one, or leave -i out")]
        )
    asked = [one for one in (path, os.environ.get(VARIABLE)) if one]
    present = [absolute(one) for one in (*asked, *PLACES) if os.path.lexists(os.path.expanduser(one))]
    if not asked and not present:
        raise InventoryError([Problem("", 0, "", _nothing_found())])
    chosen = absolute(asked[0]) if asked else present[0]
    others = {os.path.realpath(one): one for one in present}
    others.pop(os.path.realpath(chosen), None)
    return chosen, list(others.values())


def absolute(path: str | os.PathLike[str]) -> Path:
    """A symlink stays as it is: its target may change with each deploy, and the last good copy must not."""
    try:
        return Path(os.path.expanduser(path)).absolute()
    except OSError:
        message = "the current folder no longer exists; give the inventory's full path"
        raise InventoryError([Problem(os.fspath(path), 0, "", message)]) from None


def _nothing_found() -> str:
    for place in PLACES:
        if os.path.exists(os.path.expanduser(near := place.replace(".yaml", ".yml"))):
            return f"no inventory was found; rename {near} to end in .yaml, or name it with -i"
    remedy = f"name one with -i or {VARIABLE}, or write one with `killswitch init`"
    return f"no inventory was found at {', '.join(PLACES)}; {remedy}"
