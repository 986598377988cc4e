"""A halt as the one line of JSON that servers keep and gates read."""

import functools
import json
import re
from collections.abc import Iterable

from killswitch.model import Halt, Level
from killswitch.text import fold

RECORD_VERSION = 1
HALT_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_RECORD_NAME = re.compile(rf"([1-4])-({HALT_ID.pattern})\.json")
_RANGE = re.compile(r"(.*)\[([0-9]{1,9}):([0-9]{1,9})\]([^0-9]*)", re.DOTALL)
_MOST_NAMES = 25_000
_MOST_LISTED = 200


def encode(halt: Halt) -> str:
    """Every server gets every name, so runs of names are written as ranges.

    If that is still long and the halt covers the whole inventory, an empty list says so.
    """
    servers = fold(halt.servers, ":")
    whole = not halt.only and len(servers) > _MOST_LISTED
    names = {"servers": [] if whole else servers, "only": fold(halt.only, ":")}
    return json.dumps({"version": RECORD_VERSION, **halt.to_dict(), **names}, separators=(",", ":"))


@functools.lru_cache(maxsize=64)
def decode(file_name: str, text: str) -> Halt | None:
    """The halt in a server's file, or None if the name is no record's.

    As for a gate, the name decides the level, and a record that cannot be read is a halt of
    every asset. Such a halt has no inventory and no servers.
    """
    if not (named := _RECORD_NAME.fullmatch(file_name)):
        return None
    level, halt_id = Level(int(named[1])), named[2]
    try:
        record = json.loads(text)
        inventory, actor, reason, at = _texts(
            [record[key] for key in ("inventory", "actor", "reason", "started_at")]
        )
        servers, only = _unfold(_texts(record["servers"])), _unfold(_texts(record.get("only", [])))
        return Halt(halt_id, level, inventory, servers, _texts(record["assets"]), only, actor, reason, at)
    except (ValueError, TypeError, LookupError, RecursionError):
        assets = ("*",) if level is Level.ASSET else ()
        return Halt(halt_id, level, "", assets=assets, reason="its record is empty or damaged")


def _texts(values: object) -> tuple[str, ...]:
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise TypeError(values)
    return tuple(values)


def _unfold(names: Iterable[str]) -> tuple[str, ...]:
    unfolded: list[str] = []
    for name in names:
        if not (found := _RANGE.fullmatch(name)):
            unfolded.append(name)
            continue
        numbers = range(int(found[2]), int(found[3]) + 1)
        if len(unfolded) + len(numbers) > _MOST_NAMES:
            raise ValueError(name)
        unfolded += [f"{found[1]}{number:0{len(found[2])}}{found[4]}" for number in numbers]
    return tuple(unfolded)
