"""Entries of an inventory as YAML, each on one line whatever its text holds, so that a `#` covers it."""

import re
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from killswitch.inventory import InventoryError
from killswitch.inventory.validating import validate
from killswitch.text import fold

Entry = dict[str, Any]

_PLAIN = re.compile(
    r"(?!(?i:null|true|false|yes|no|on|off)$)([A-Za-z_/]|~/)[\w./@-]*|[1-9]\d*|\d+(\.\d+){3}", re.ASCII
)


def flow(value: object) -> str:
    """A value in YAML's one-line form."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    if isinstance(value, bool):
        return str(value).lower()
    if _PLAIN.fullmatch(text := str(value)):
        return text
    return yaml.safe_dump(
        text, default_style='"', width=sys.maxsize, allow_unicode=text.isprintable()
    ).strip()


def by_reason(remarks: Iterable[tuple[str, str]]) -> list[str]:
    """Servers and what is said of each, as lines like `web[01:03], db: the reason`."""
    servers: dict[str, list[str]] = {}
    for server, reason in remarks:
        servers.setdefault(reason, []).append(server)
    return [f"{', '.join(fold(names, ':'))}: {reason}" for reason, names in servers.items()]


@cache
def accepts_server(key: str, value: str) -> bool:
    """Whether the loader takes this value for a server's key."""
    return _accepts({"servers": {"a": {key: value}}})


def accepts_daemon(name: str, manager: Entry) -> bool:
    """Whether the loader takes a daemon of this name and manager key."""
    return _accepts({"servers": {"a": {}}, "daemons": {name: {"servers": "a", "role": "agent", **manager}}})


def _accepts(keys: Entry) -> bool:
    try:
        validate(flow({"name": "a", **keys}).encode(), Path("/killswitch.yaml"))
    except InventoryError:
        return False
    return True
