"""YAML as the loader sees it: text, lists and mappings that know their lines."""

from functools import cached_property
from typing import TypeAlias

from killswitch.inventory.errors import Place


class Text(str):
    """A scalar exactly as written, so that the ticker ON is not True and 0600 is not 384."""

    line = 0
    plain = True
    """It has no quotes."""

    @property
    def null(self) -> bool:
        return self.plain and self in ("", "~", "null", "Null", "NULL")


class Items(list["Node"]):
    line = 0


class Pairs(dict[str, "Node"]):
    """A mapping. Its keys are Text, and `merged` holds those that `<<` brought in."""

    line = 0
    merged: frozenset[str] = frozenset()

    @cached_property
    def _spellings(self) -> dict[str, str]:
        own_last = sorted(self, key=lambda key: key not in self.merged)
        return {key: key for key in self} | {
            fold(key): key for key in own_last if fold(key) not in self or fold(key) in self.merged
        }

    def spelling(self, key: str) -> str | None:
        """The file's own key for `key`, which a section may have in another letter case."""
        return self._spellings.get(key)


Node: TypeAlias = Text | Items | Pairs


def fold(word: str) -> str:
    """The form in which two spellings of a key or of a choice are equal."""
    return word.strip().lower().replace("-", "_").replace(" ", "_")


def line_of(key: str) -> int:
    return key.line if isinstance(key, Text) else 0


def child(node: Node | None, key: str) -> Node | None:
    """A section's value for `key`, in whatever spelling, if it is a section and has one."""
    if isinstance(node, Pairs) and (spelt := node.spelling(key)) is not None:
        return node[spelt]
    return None


def locate(node: Node, place: Place) -> int:
    """The line of the value at `place`, or of the nearest thing around it that the file has."""
    line = 0
    for part in place:
        if isinstance(node, Items) and isinstance(part, int) and part < len(node):
            node = node[part]
            line = node.line
        elif isinstance(node, Pairs) and isinstance(part, str):
            key = node.spelling(part)
            if key is None:
                break
            node, line = node[key], line_of(key)
    return line
