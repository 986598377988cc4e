"""Commands and paths, spelled so that they can be pasted into a shell."""

import os
import shlex
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from killswitch.model import Level


class Commands(NamedTuple):
    """How the operator named the inventory, which every command that is suggested must repeat."""

    inventory: str | None = None
    last_good: bool = False

    def spell(self, *words: str, flags: Iterable[str] = ()) -> str:
        """`killswitch WORDS FLAGS`, on the same inventory."""
        chosen = ("-i", self.inventory) if self.inventory else ()
        fallback = ("--last-good",) if self.last_good else ()
        split = words.index("--") if "--" in words else len(words)
        return join(("killswitch", *chosen, *words[:split], *flags, *fallback, *words[split:]))


def halt_words(level: Level, assets: Sequence[str] = (), only: Iterable[str] = ()) -> list[str]:
    """The words after `killswitch` that make this halt."""
    scope = repeated("--only", only)
    if any(asset.startswith("-") for asset in assets):
        return ["halt", level.word, *scope, "--", *assets]
    return ["halt", level.word, *assets, *scope]


def repeated(option: str, values: Iterable[str]) -> list[str]:
    """`--only a --only b`."""
    return [word for value in values for word in (option, value)]


def join(words: Iterable[str]) -> str:
    """A command line that gives a shell exactly these words."""
    return " ".join(shlex.quote(word) if word.isprintable() else _escaped(word) for word in words)


def _escaped(word: str) -> str:
    """A newline or a stray byte is escaped on screen, so it needs the quotes that read escapes back."""
    characters = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\{b:03o}" for b in os.fsencode(word))
    return f"$'{''.join(characters)}'"


def short_path(path: str) -> str:
    """The path with `~` for the home folder."""
    home = os.path.expanduser("~").rstrip("/")
    return "~" + path[len(home) :] if home and path.startswith(home + "/") else path
