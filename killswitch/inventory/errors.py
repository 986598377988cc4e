"""What is wrong with an inventory, in words that say where, why and what to do, and how large one may be."""

from collections.abc import Iterable
from dataclasses import dataclass

from killswitch.text import count, printable

Place = tuple[str | int, ...]
"""The keys and list positions that lead to a value."""

MAX_BYTES = 10_000_000
MAX_SERVERS = 20_000
MAX_STEPS = 500_000
MAX_DEPTH = 50

TOO_LARGE = (
    f"the YAML is over {MAX_BYTES // 1_000_000} MB, counting what aliases repeat; use groups and ranges"
)
TOO_MANY_SERVERS = f"there are more than {MAX_SERVERS:,} servers; split the fleet into several inventories"
TOO_MANY_STEPS = (
    f"a full stop would take more than {MAX_STEPS:,} steps; split the fleet into several inventories"
)
TOO_MANY_MEMBERS = f"the groups have more than {MAX_STEPS:,} members in all; use fewer groups"
TOO_DEEP = f"the YAML nests more than {MAX_DEPTH} deep, counting aliases; flatten it"


@dataclass(frozen=True, slots=True)
class Problem:
    """One fault. `message` gives its cause and its remedy; `line` is 0 for the file as a whole."""

    file: str
    line: int
    key: str
    message: str

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return ": ".join(printable(part) for part in (place, self.key, self.message) if part)


def in_order(problems: Iterable[Problem]) -> tuple[Problem, ...]:
    """In the order of the file, and once each even if an alias repeats their line."""
    distinct: dict[tuple[int, str, str], Problem] = {}
    for one in problems:
        distinct.setdefault((one.line, one.key.rpartition(".")[2], one.message), one)
    return tuple(sorted(distinct.values(), key=lambda problem: problem.line))


class InventoryError(Exception):
    """The inventory cannot be used. `problems` holds every reason, in the order of the file."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = in_order(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        lines = [str(problem) for problem in self.problems]
        return "\n".join(
            [f"{count(len(lines), 'problem')} in the inventory:", *lines] if lines[1:] else lines
        )


def quoted(text: str) -> str:
    """A user's text inside a message."""
    return f"'{printable(text, 80)}'"


def suggest(word: str, known: Iterable[str]) -> str:
    """The remedy for a name that does not exist: the nearest one that does, or the choices."""
    import difflib

    names = {name.casefold(): name for name in known}
    wanted = word.casefold()[:200]
    # Comparing is slow, and a fleet may have 20,000 names: only those that sort nearby are tried.
    ordered = sorted({*names, wanted})
    at = ordered.index(wanted)
    nearby = [name for name in ordered[max(0, at - 200) : at + 200] if name in names]
    if close := difflib.get_close_matches(wanted, nearby, n=1):
        return f"did you mean {quoted(names[close[0]])}?"
    if not names:
        return "none is defined, so define it first"
    return f"use one of: {', '.join(list(names.values())[:20])}{', ...' if len(names) > 20 else ''}"


class FatalProblem(Exception):
    """Reading on would be pointless or slow. It is no ValueError, so that no validator collects it."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(line, message)
        self.line, self.message = line, message
