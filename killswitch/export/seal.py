"""The script's first and last lines, which show a copy to be cut short, edited or out of date."""

import hashlib
import re
from collections.abc import Callable

from killswitch.inventory import Inventory
from killswitch.remote.script import to_bytes

# A shell runs a group only once it has read all of it. The trap speaks for a copy that ends early,
# which could otherwise exit 0.
_HEAD = """#!/bin/sh
{{ trap 'echo "This copy is cut short or damaged. Nothing was done." >&2; exit 2' EXIT; }}
# Made by `killswitch export`. It halts the fleet with only sh and ssh: see `sh halt.sh --help`.
# Do not edit it. `killswitch export --check FILE` tells whether it is still current.
# killswitch export format 1, inventory {digest}
{{
trap - EXIT
LC_ALL=C
"""
_STAMP = re.compile(rb"^# killswitch export format ([0-9]+), inventory ([0-9a-f]*)", re.MULTILINE)
_SEALED = re.compile(rb"(.*\n)# sha256 ([0-9a-f]{64})\n}\n", re.DOTALL)


def wrap(inventory: Inventory, body: str) -> bytes:
    """The script around its body."""
    text = to_bytes(f"{_HEAD.format(digest=inventory.digest)}{body}\n")
    return text + f"# sha256 {hashlib.sha256(text).hexdigest()}\n}}\n".encode()


def staleness(copy: bytes, inventory: Inventory, render: Callable[[Inventory], bytes]) -> str | None:
    """Why the copy is not what an export would give now, or None if it is."""
    if not (stamp := _STAMP.search(copy[:1000])):
        return "it is empty, cut short, or not made by `killswitch export`"
    if b"\r\n" in copy[:12]:
        return "it was saved with Windows line endings, which sh cannot run"
    if not (sealed := _SEALED.fullmatch(copy)):
        return "it is cut short, or its end was edited"
    if hashlib.sha256(sealed[1]).hexdigest().encode() != sealed[2]:
        return "it was edited after the export"
    if stamp[2].decode() != inventory.digest:
        return "the inventory has changed since the export"
    if copy != render(inventory):
        return (
            "killswitch has changed since the export, or else ssh_config, the machine or the inventory's path"
        )
    return None
