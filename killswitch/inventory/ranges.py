"""Ranges in names, as Ansible writes them: trade[01:04], rack[a:c], node[0:10:2]."""

import itertools
import math
import re

from killswitch.inventory import limits

# The form with a dash is how results are folded, so a name can be pasted from a report.
_RANGE = re.compile(
    r"\[(?:([0-9]{1,18})[:-]([0-9]{1,18})|([a-z]):([a-z])|([A-Z]):([A-Z]))(?::([0-9]{1,9}))?\]"
)


class TooMany(ValueError):
    """A range names more servers than an inventory may have."""


def expand(name: str) -> list[str]:
    """Every name that `name` stands for, or ValueError("the cause; the remedy")."""
    parts: list[list[str]] = []
    at = 0
    for found in _RANGE.finditer(name):
        parts += [[name[at : found.start()]], _values(found)]
        at = found.end()
        if len(name) > 255:
            raise ValueError("a name with a range is over 255 characters; shorten it")
        if math.prod(map(len, parts)) > limits.SERVERS:
            raise TooMany(limits.TOO_MANY_SERVERS)
    return ["".join(pieces) for pieces in itertools.product(*parts, [name[at:]])]


def _values(found: re.Match[str]) -> list[str]:
    first, last = (end for end in found.groups()[:6] if end)
    number = int if first.isdigit() else ord
    step = int(found[7] or 1)
    if number(first) > number(last) or not step:
        raise ValueError(f"the range {found[0]} is empty; put the lower end first, with a step of 1 or more")
    span = range(number(first), number(last) + 1, step)
    if len(span) > limits.SERVERS:
        raise TooMany(limits.TOO_MANY_SERVERS)
    if not first.isdigit():
        return [chr(code) for code in span]
    if any(end != str(int(end)) for end in (first, last)) and len(first) != len(last):
        raise ValueError(f"the ends of {found[0]} differ in width; pad both with zeros, or neither")
    return [f"{value:0{len(first)}}" for value in span]
