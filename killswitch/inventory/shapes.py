"""Lists, mappings and sections: the shapes that a node may take, and what is said of the others."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from killswitch.inventory.errors import quoted, suggest
from killswitch.inventory.fields import Finding, Name, Section
from killswitch.inventory.nodes import Items, Node, Pairs, Text, fold, line_of
from killswitch.inventory.parsing import repeated

ENTRY_NAME = "\0"
"""Carries an entry's name among its values. No file can have this key."""


class Entry(NamedTuple):
    """A section with the name under which it stands."""

    name: str
    node: Node


class Findings(ValueError):
    """Several faults in one section."""

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__("findings")
        self.findings = findings


class Stray(NamedTuple):
    """Stands for the value of a key that its section cannot take, to reach the error's report."""

    key: str
    known: Collection[str]
    first: int = 0
    """The line on which the section already has this key."""

    def message(self) -> str:
        if self.first:
            return repeated(self.key, self.first)
        if re.match(r"\w+[:=]", self.key):
            # What follows the colon is a value, and may be a secret.
            return "a key and its value have run together; write a colon and a space between them"
        return f"unknown key; {suggest(self.key, self.known)}"


def no_items(node: Node) -> Node:
    return Items() if _says_none(node) else node


def no_pairs(node: Node) -> Node:
    return Pairs() if _says_none(node) else node


def _says_none(node: Node) -> bool:
    return isinstance(node, Text) and (node.null or fold(node) == "none")


def items(node: Node, *, required: bool, names: bool) -> list[Node]:
    """A list's items, or the one value that stands without brackets."""
    if isinstance(node, Items):
        if required and not node:
            raise ValueError("the list is empty; name at least one")
        return node
    if names and isinstance(node, Text) and node.plain and "," in node:
        raise ValueError(
            f"{quoted(node)} reads as one name; put [brackets] around a list, or quotes around a name"
        )
    return [node]


def entries(node: Node, *, named: bool) -> dict[str, Node | Entry]:
    """A mapping whose keys the user chooses."""
    if isinstance(node, Text) and node.null:
        return {}
    if isinstance(node, Items):
        raise ValueError("a mapping belongs here, not a list; write `name: ...` lines without dashes")
    if not isinstance(node, Pairs):
        raise ValueError("a mapping belongs here, not one value; write indented `name: ...` lines")
    if any(not key.strip() for key in node):
        raise ValueError("an entry has an empty name; give it one")
    return {str(key): Entry(str(key), value) if named else value for key, value in node.items()}


def keyed(node: Node | Entry, known: Collection[str], shorthand: str | None) -> dict[str, object]:
    """A section's values under their proper keys, however the file spells those."""
    if isinstance(node, Entry):
        return {**keyed(node.node, known, shorthand), ENTRY_NAME: node.name}
    if shorthand and not isinstance(node, Pairs):
        return {shorthand: node}
    if isinstance(node, Text) and node.null:
        return {}
    if not isinstance(node, Pairs):
        raise ValueError(f"a mapping belongs here; write `key: value` with these keys: {', '.join(known)}")
    values: dict[str, object] = {}
    lines: dict[str, int] = {}
    for key, value in node.items():
        if (proper := fold(key)) not in known:
            values[re.sub(r"(?s)^(\w+[:=]).*", r"\1", key)] = Stray(key, known)
        elif proper not in values:
            values[proper], lines[proper] = value, line_of(key)
        elif key not in node.merged:
            values[f"{key} "] = Stray(key, known, lines[proper])
    return values


def build(section: type[Section], values: dict[str, Any], choices: dict[str, list[str]]) -> Section:
    """The section, from values that are each valid."""
    if (own := values.pop(ENTRY_NAME, None)) and section.__annotations__.get("name") is Name:
        values["name"] = own
    for name, kinds in choices.items():
        given = [kind for kind in kinds if kind in values]
        if len(given) != 1:
            cause = f"it has {' and '.join(given)}" if given else f"it has no {name}"
            raise ValueError(f"{cause}; give exactly one of: {', '.join(kinds)}")
        values[name] = values.pop(given[0])
    built = section(**values)
    if findings := list(built.problems()):
        raise Findings(findings)
    return built
