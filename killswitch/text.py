"""Text for people: safe to print, and short enough for a phone."""

import re
from collections.abc import Iterable

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)", re.DOTALL)


def printable(text: str, limit: int = 2000) -> str:
    """One line that cannot move a cursor, change a colour or reverse what follows it."""
    cut = text if len(text) <= limit else text[: limit - 3] + "..."
    if cut.isprintable():
        return cut
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in cut)


def count(number: int, noun: str) -> str:
    """`1 server`, `3 servers`."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def seconds(duration: float) -> str:
    """`10s`, `0.5s`."""
    return f"{round(duration, 2):g}s"


def fold(names: Iterable[str], between: str = "-") -> list[str]:
    """Runs of numbered names as ranges: `ld07` and `ld08` become `ld[07-08]`."""
    runs: dict[tuple[str, int, str], list[int]] = {}
    for name in names:
        if found := _NUMBERED.fullmatch(name):
            runs.setdefault((found[1], len(found[2]), found[3]), []).append(int(found[2]))
        else:
            runs.setdefault((name, 0, ""), [])
    folded = []
    for (head, width, tail), numbers in runs.items():
        if not numbers:
            folded.append(head)
        for first, last in _spans(numbers):
            middle = f"{first:0{width}}" if first == last else f"[{first:0{width}}{between}{last:0{width}}]"
            folded.append(head + middle + tail)
    return folded


def _spans(numbers: list[int]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        if spans and spans[-1][1] == number - 1:
            spans[-1] = (spans[-1][0], number)
        else:
            spans.append((number, number))
    return spans
