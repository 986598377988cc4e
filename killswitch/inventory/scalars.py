"""One value's text to its type. Each function raises ValueError("the cause; the remedy")."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from killswitch.inventory.directory import Directory
from killswitch.inventory.errors import quoted, suggest
from killswitch.inventory.nodes import Items, Node, Pairs, Text, fold
from killswitch.inventory.secret import REFERENCE, Secret

_JSON_WORDS = {"true": True, "false": False}


@dataclass
class Reading:
    """What values need to know of the file around them, and what they have to say about it."""

    folder: str
    directory: Directory
    warnings: list[tuple[int, str]] = field(default_factory=list)


def text(node: Node) -> str:
    """The scalar as an ordinary string."""
    if not isinstance(node, Text):
        found = "a list" if isinstance(node, Items) else "a mapping"
        raise ValueError(f"one value belongs here, not {found}; if it is text, put quotes around it")
    if not node.strip():
        raise ValueError("it has no value; give one, or remove it")
    if node.null:
        raise ValueError(f"{node} means no value; give one, or put quotes around it")
    return str(node)


def literal(node: Node, reading: Reading) -> str:
    """Text that is never expanded, with a warning if its author seems to expect that."""
    value = text(node)
    if found := REFERENCE.search(value):
        warning = f"{found[0]} stays as it is, since only secrets read the environment; write the value out"
        reading.warnings.append((node.line, warning))
    return value


def secret(node: Node, _reading: Reading) -> Secret:
    value = text(node)
    if "${" in REFERENCE.sub("", value) or re.fullmatch(r"\$[A-Z_][A-Z0-9_]*", value):
        raise ValueError('this would be used as it stands; to read the environment, write "${NAME}"')
    return Secret(value)


def beside_inventory(path: str, reading: Reading) -> str:
    expanded = os.path.expanduser(path)
    if expanded.startswith("~"):
        raise ValueError(f"{quoted(path)} is in the home of no known user; write the full path")
    return os.path.join(reading.folder, expanded.removeprefix("./"))


def choice(options: Iterable[str]) -> Callable[[str], str]:
    known = {fold(option): option for option in options}

    def parse(word: str) -> str:
        if fold(word) not in known:
            raise ValueError(f"{quoted(word)} is not a choice here; {suggest(word, known.values())}")
        return known[fold(word)]

    return parse


def free_form(node: Node, reading: Reading) -> Any:
    """Plain data, in which only what JSON would write as a number, a boolean or null becomes one."""
    if isinstance(node, Pairs):
        return {str(key): free_form(value, reading) for key, value in node.items()}
    if isinstance(node, Items):
        return [free_form(item, reading) for item in node]
    if node.null:
        return None
    if node.plain and node.lower() in _JSON_WORDS:
        return _JSON_WORDS[node.lower()]
    if node.plain and re.fullmatch(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?", node):
        return float(node) if "." in node else int(node)
    return literal(node, reading) if node.strip() else str(node)
