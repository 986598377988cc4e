"""Assembles the script: the inventory's data, the servers' shell files, and then its own."""

import math
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from killswitch.export import seal
from killswitch.export.blanks import blank, word
from killswitch.export.calls import LEVELS, Call, Playbook, Work, blank_halt, playbook
from killswitch.export.logins import Login, logins
from killswitch.export.table import locality, table
from killswitch.inventory import Inventory
from killswitch.model import Level
from killswitch.remote import quote, records
from killswitch.remote.script import CORE, assign, frame, library

H = TypeVar("H", bound=Hashable)

_SHELL_FILES = ("main.sh", "fleet.sh", "calls.sh")
_AWK_FILES = ("text", "assets", "table", "request", "report")
_WAVE = 32
_BASTION_WAVE = 6
"""With the quarter of the wave before that may still be logging in, under sshd's default of 10."""
_LOGIN_TIME = 2
"""Added to the grace before tokens are revoked, because a daemon's grace starts after its login."""


def render(inventory: Inventory) -> bytes:
    """The whole script. The same inventory, killswitch and ssh_config always give the same text."""
    book, ways = playbook(inventory), logins(inventory)
    jobs = _numbered(work for call in book.calls for work in call.work.values())
    files = _numbered([CORE, *(name for work in jobs for name in work.job.needs)])
    routes = _numbered(command for login in ways.values() for command in login.commands)
    parts = [
        f"unset {' '.join(sorted(inventory.secret_names))}",
        assign(kx_phrase=inventory.confirmation, kx_exported_on=os.uname().nodename),
        assign(
            kx_locals=" ".join(str(n) for n, server in enumerate(inventory.servers.values()) if server.local)
        ),
        assign(kx_table=table(inventory, book, jobs)),
        _choice("kx_choose_level", {int(level): _level(inventory, book, ways, level) for level in LEVELS}),
        _choice("kx_choose_call", dict(enumerate(_call(call, ways, routes, jobs) for call in book.calls))),
        _choice("kx_ssh", {number: command for command, number in routes.items()}),
        _choice("kx_choose_job", {number: _job(work, files) for work, number in jobs.items()}),
        _choice("kx_print_library", {n: f"printf '%s' {quote(library(name))}" for name, n in files.items()}),
        *(f"kx_{name}_awk={quote(source(f'{name}.awk'))}" for name in _AWK_FILES),
        *map(source, _SHELL_FILES),
        'kx_main "$@"',
    ]
    return seal.wrap(inventory, "\n".join(parts))


def source(name: str) -> str:
    """One of this package's shell or awk files."""
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _numbered(things: Iterable[H]) -> dict[H, int]:
    return {thing: number for number, thing in enumerate(dict.fromkeys(things))}


def _choice(function: str, branches: Mapping[int, str]) -> str:
    cases = "".join(f"{number}) {text} ;;\n" for number, text in branches.items())
    return f"{function}() {{\ncase $1 in\n{cases}esac\n}}"


def _level(inventory: Inventory, book: Playbook, ways: Mapping[str, Login], level: Level) -> str:
    registries = [n for n, call in enumerate(book.calls) if call.is_registry and level in call.work]
    facts = assign(
        kx_servers=len(inventory.servers),
        kx_calls=len(inventory.servers) + len(registries),
        kx_queues=" ".join(_queues(book.calls, ways, level)),
        kx_registries=" ".join(map(str, registries)),
        kx_tokens_wait=math.ceil(book.grace[level]) + _LOGIN_TIME,
    )
    return f"{facts} kx_record={word(_record(inventory, level))}"


def _record(inventory: Inventory, level: Level) -> str:
    assets = blank("assets_json")
    record = records.encode(replace(blank_halt(inventory, level), assets=(assets,)))
    # The record fills a blank itself.
    return record.replace(f'"{assets}"', assets).replace("'", r"\u0027")


def _queues(calls: Sequence[Call], ways: Mapping[str, Login], level: Level) -> Iterator[str]:
    """The servers behind each bastion, in waves. Those with something to stop go first."""
    queues: dict[str, list[int]] = {}
    for number, call in enumerate(calls):
        if call.server and not call.server.local and not call.is_registry:
            queues.setdefault(ways[call.server.name].bastion, []).append(number)
    for bastion, numbers in queues.items():
        numbers.sort(key=lambda number: len(calls[number].work[level].steps) == 1)
        size = _BASTION_WAVE if bastion else _WAVE
        yield "/".join(",".join(map(str, numbers[at : at + size])) for at in range(0, len(numbers), size))


def _call(call: Call, ways: Mapping[str, Login], routes: Mapping[str, int], jobs: Mapping[Work, int]) -> str:
    server = call.server
    commands = ways[server.name].commands if server else ()
    return assign(
        kx_address=server.address if server else "",
        kx_routes=" ".join(str(routes[command]) for command in commands),
        kx_shell="sudo -n sh -s" if server and server.sudo else "sh -s",
        kx_local=locality(call),
        **{f"kx_job_{int(level)}": jobs[work] for level, work in call.work.items()},
    )


def _job(work: Work, files: Mapping[str, int]) -> str:
    needs = " ".join(str(files[name]) for name in dict.fromkeys((CORE, *work.job.needs)))
    limits = assign(kx_needs=needs, kx_timeout=math.ceil(work.job.timeout))
    return f"{limits} kx_body={word(frame(work.job.body, blank('nonce')))}"
