"""The plan as tab-separated rows, which table.awk reads."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping

from killswitch import plan
from killswitch.export.calls import LEVELS, Call, Playbook, Work
from killswitch.inventory import Inventory
from killswitch.model import Kind, Level, Role

Row = tuple[object, ...]

_ESCAPES = str.maketrans({"%": "%25", "\n": "%0A", "\t": "%09"})
_CASED_BELOW = 0x20000
_BEYOND = {
    Kind.VENUE: ("venues", "cancel the open orders at"),
    Kind.HOOK: ("hooks", "run the hook"),
    Kind.REGISTRY: ("tokens", "revoke the tokens in"),
}


def table(inventory: Inventory, book: Playbook, jobs: Mapping[Work, int]) -> str:
    """Every row."""
    rows = [
        ("inventory", inventory.name, inventory.path, os.uname().nodename),
        *_assets(inventory),
        *(_call(number, call, jobs) for number, call in enumerate(book.calls)),
        *(("step", job, *step[:3], _flag(step[3])) for work, job in jobs.items() for step in work.steps),
        *(("fault", int(level), s.name, s.detail) for level in LEVELS for s in book.faults[level]),
        *(("undone", int(level), *row) for level in LEVELS for row in _undone(inventory, book, level)),
    ]
    return lines(rows)


def lines(rows: Iterable[Row]) -> str:
    """Rows as text."""
    return "".join("\t".join(str(cell).translate(_ESCAPES) for cell in row) + "\n" for row in rows)


def alphabet(names: Iterable[str]) -> Iterator[Row]:
    """What awk must know of Unicode to compare any text with these names as Python would.

    A letter whose folded form shares nothing with them can only match a star, folded or not.
    """
    used = {letter for name in names for letter in name.casefold()}
    yield from (("fold", *pair) for pair in _folds() if used.intersection(pair[1]))
    yield ("spaces", *(code for code in range(1, 0x3001) if chr(code).isspace()))


def locality(call: Call) -> str:
    """`local` was settled for the exporting machine. Anywhere else it would halt the wrong one."""
    return "always" if not call.server else "exported" if call.server.local else ""


@functools.cache
def _folds() -> list[tuple[str, str]]:
    letters = map(chr, range(_CASED_BELOW))
    return [(letter, letter.casefold()) for letter in letters if letter.casefold() != letter]


def _assets(inventory: Inventory) -> Iterator[Row]:
    known, any_asset = plan.known_assets(inventory)
    yield from alphabet(known)
    yield from (("known", name.casefold(), name) for name in dict.fromkeys(known))
    if any_asset:
        yield ("open",)
    for daemon in inventory.daemons.values():
        if daemon.role is Role.TRADING:
            yield ("trader", daemon.name)
            yield from (("trades", asset.casefold()) for asset in daemon.assets or ())


def _call(number: int, call: Call, jobs: Mapping[Work, int]) -> Row:
    server = call.server
    retired = server.retired if server and server.retired and not call.is_registry else ""
    fenced = _flag(bool(server and server.fence))
    numbers = (jobs[call.work[level]] if level in call.work else "" for level in LEVELS)
    return (
        "call",
        number,
        server.name if server else "this machine",
        retired,
        fenced,
        locality(call),
        *numbers,
    )


def _undone(inventory: Inventory, book: Playbook, level: Level) -> Iterator[tuple[str, str]]:
    for step in book.beyond[level]:
        what, act = _BEYOND[step.kind]
        yield what, f"{act} {step.name}"
    # As in the command, a notice that is not sent does not fail the halt.
    if due := [name for name, notifier in inventory.notify.items() if notifier.level <= level]:
        yield "", f"send the notices ({', '.join(due)}); tell the team yourself"


def _flag(value: bool) -> str:
    return "1" if value else ""
