"""A line of a report, and how it is laid out for a narrow screen."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from killswitch.text import printable

_LONGEST = 100_000


class Tone(StrEnum):
    """What a line means, as an ANSI style. The words must say the same without it."""

    PLAIN = ""
    STRONG = "1"
    GOOD = "1;32"
    WARN = "33"
    BAD = "1;31"


class Line(NamedTuple):
    """Raw text, which `rows` makes safe to print."""

    text: str = ""
    tone: Tone = Tone.PLAIN
    whole: bool = False
    """A command or a path: a line break inside it would spoil a paste."""


def rows(line: Line, width: int | None = None) -> list[str]:
    """The line made printable, and broken between words to fit `width`. Later rows hang under the first."""
    text = printable(line.text, _LONGEST)
    if width is None or line.whole or len(text) <= width:
        return [text]
    margin = len(text) - len(text.lstrip(" "))
    first, *words = text[margin:].split(" ")
    broken = [" " * margin + first]
    for word in words:
        fits_nowhere = len(word) > width  # A path, which the terminal will have to break in any case.
        if fits_nowhere or len(broken[-1]) + 1 + len(word) <= width:
            broken[-1] += " " + word
        elif word:
            broken.append(" " * max(margin, 2) + word)
    return [row.rstrip(" ") for row in broken]


def plain(lines: Iterable[Line], width: int | None = None) -> str:
    """The lines as one text with no colour. A page or a chat message must still escape its own markup."""
    return "\n".join(row for line in lines for row in rows(line, width))


def paragraphs(*blocks: Iterable[Line]) -> list[Line]:
    """The blocks that hold anything, with an empty line between them."""
    joined: list[Line] = []
    for block in map(list, blocks):
        joined += [Line(), *block] if joined and block else block
    return joined
