"""Assembles the script, and seals it so that a copy that is cut short, edited or out of date shows."""

import hashlib
import math
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from killswitch.export.calls import (
    LEVELS,
    PlannedJob,
    ScriptCall,
    ScriptPlan,
    blank_halt,
    locality,
    script_plan,
    table,
    word,
)
from killswitch.export.logins import SshCommands, logins
from killswitch.inventory import Inventory
from killswitch.model import Level
from killswitch.remote import quote
from killswitch.remote.script import CORE, assign, blank, frame, kept, library, to_bytes
from killswitch.remote.state import encode_record

H = TypeVar("H", bound=Hashable)

_SHELL_FILES = ("main.sh", "calls.sh")
_AWK_FILES = ("text", "assets", "plan", "report")
_WAVE = 32
_BASTION_WAVE = 6
"""With the quarter of the wave before that may still be logging in, under sshd's default of 10."""
_LOGIN_TIME = 2
"""Added to the grace before tokens are revoked, because a daemon's grace starts after its login."""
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


def render(inventory: Inventory) -> bytes:
    """The whole script. The same inventory, killswitch and ssh_config always give the same text."""
    whole, ways = script_plan(inventory), logins(inventory)
    jobs = _numbered(work for call in whole.calls for work in call.work.values())
    files = _numbered([CORE, *(name for work in jobs if not work.installed for name in work.job.needs)])
    routes = _numbered(command for login in ways.values() for command in login.commands)
    parts = [
        f"unset {' '.join(sorted(inventory.secret_names))}",
        assign(kx_phrase=inventory.confirmation, kx_exported_on=os.uname().nodename),
        assign(
            kx_locals=" ".join(str(n) for n, server in enumerate(inventory.servers.values()) if server.local)
        ),
        assign(kx_table=table(inventory, whole, jobs)),
        _choice("kx_choose_level", {int(level): _level(inventory, whole, ways, level) for level in LEVELS}),
        _choice(
            "kx_choose_call",
            dict(enumerate(_call(inventory, call, ways, routes, jobs) for call in whole.calls)),
        ),
        _choice("kx_ssh", {number: command for command, number in routes.items()}),
        _choice("kx_choose_job", {number: _job(work, files) for work, number in jobs.items()}),
        _choice(
            "kx_print_library", {n: f"printf '%s' {quote(kept(library(name)))}" for name, n in files.items()}
        ),
        *(f"kx_{name}_awk={quote(source(f'{name}.awk'))}" for name in _AWK_FILES),
        *map(source, _SHELL_FILES),
        'kx_main "$@"',
    ]
    return _seal(inventory, "\n".join(parts))


def source(name: str) -> str:
    """One of this package's shell or awk files."""
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _numbered(things: Iterable[H]) -> dict[H, int]:
    return {thing: number for number, thing in enumerate(dict.fromkeys(things))}


def _choice(function: str, branches: Mapping[int, str]) -> str:
    cases = "".join(f"{number}) {text} ;;\n" for number, text in branches.items())
    return f"{function}() {{\ncase $1 in\n{cases}esac\n}}"


def _level(inventory: Inventory, whole: ScriptPlan, ways: Mapping[str, SshCommands], level: Level) -> str:
    registries = [n for n, call in enumerate(whole.calls) if call.is_registry and level in call.work]
    facts = assign(
        kx_servers=len(inventory.servers),
        kx_calls=len(inventory.servers) + len(registries),
        kx_queues=" ".join(_queues(whole.calls, ways, level)),
        kx_registries=" ".join(map(str, registries)),
        kx_tokens_wait=math.ceil(whole.grace[level]) + _LOGIN_TIME,
    )
    return f"{facts} kx_record={word(_record(inventory, level))}"


def _record(inventory: Inventory, level: Level) -> str:
    assets = blank("assets_json")
    record = encode_record(replace(blank_halt(inventory, level), assets=(assets,)))
    # The record fills a blank itself.
    return record.replace(f'"{assets}"', assets).replace("'", r"\u0027")


def _queues(calls: Sequence[ScriptCall], ways: Mapping[str, SshCommands], level: Level) -> Iterator[str]:
    """The servers behind each bastion, in waves. Those with something to stop go first."""
    queues: dict[str, list[int]] = {}
    for number, call in enumerate(calls):
        if call.server and not call.server.local and not call.is_registry:
            queues.setdefault(ways[call.server.name].bastion, []).append(number)
    for bastion, numbers in queues.items():
        numbers.sort(key=lambda number: len(calls[number].work[level].steps) == 1)
        size = _BASTION_WAVE if bastion else _WAVE
        yield "/".join(",".join(map(str, numbers[at : at + size])) for at in range(0, len(numbers), size))


def _call(
    inventory: Inventory,
    call: ScriptCall,
    ways: Mapping[str, SshCommands],
    routes: Mapping[str, int],
    jobs: Mapping[PlannedJob, int],
) -> str:
    server = call.server
    commands = ways[server.name].commands if server else ()
    return assign(
        kx_address=server.address if server else "",
        kx_routes=" ".join(str(routes[command]) for command in commands),
        kx_shell=inventory.login_command(server) if server else "sh -s",
        kx_local=locality(call),
        **{f"kx_job_{int(level)}": jobs[work] for level, work in call.work.items()},
    )


def _job(work: PlannedJob, files: Mapping[str, int]) -> str:
    timeout = math.ceil(work.job.timeout)
    if work.installed and work.job.request:
        return (
            f"{assign(kx_needs='', kx_timeout=timeout)} kx_body={word(work.job.request.line(blank('nonce')))}"
        )
    needs = " ".join(str(files[name]) for name in dict.fromkeys((CORE, *work.job.needs)))
    return (
        f"{assign(kx_needs=needs, kx_timeout=timeout)} kx_body={word(frame(work.job.body, blank('nonce')))}"
    )


def _seal(inventory: Inventory, body: str) -> bytes:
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
