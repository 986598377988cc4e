"""Puts a `killswitch agent` request, and shows the reply."""

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from killswitch.cli._invocation import Invocation
from killswitch.identity import login
from killswitch.model import UsageError
from killswitch.report.lines import Line, Tone

if TYPE_CHECKING:
    from killswitch.journal import Journal

Row = dict[str, Any]
_PLACE = ("server", "user", "gate_dir")


def put(run: Invocation, operation: str, options: dict[str, Any]) -> int:
    """Carry the request out, print its result and return the exit code."""
    from killswitch.agents import operate
    from killswitch.journal import Journal

    for name, value in options.items():
        if name != "reason" and isinstance(value, str) and not value.strip():
            raise UsageError(f"the {name.replace('_', ' ')} is blank; is a shell variable unset?")
    place = {name: options.pop(name) for name in _PLACE}
    inventory = run.load() if place["server"] else None
    journal, warnings = (Journal(inventory.name), []) if inventory else local_journal(run)
    result = run.consult(
        lambda: operate(operation, options, actor=login(), journal=journal, inventory=inventory, **place)
    )
    result["warnings"] += warnings
    run.report(result, _lines(run, result, place))
    return int(not result["success"])


def local_journal(run: Invocation) -> "tuple[Journal, list[str]]":
    """The inventory's journal. An agent's machine often has no inventory, and a broken one blocks no stop."""
    from killswitch.inventory import InventoryError, find, load
    from killswitch.journal import Journal

    try:
        path = find(run.inventory_path)[0]
    except InventoryError:
        return Journal("local"), []
    try:
        return Journal(load(path).name), []
    except InventoryError:
        return Journal("local"), [f"{path} cannot be used, so this is logged under the name `local`"]


def lock_time(_: click.Context, __: click.Parameter, text: str) -> float:
    """Seconds, from `90s`, `2h` or `7d`."""
    from killswitch.inventory.fields import duration

    try:
        seconds = duration(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if not seconds:
        raise click.BadParameter("a lock of no time locks nothing; write a time such as 2h")
    return seconds


def _lines(run: Invocation, result: Row, place: Row) -> Iterator[Line]:
    if result["operation"] in _LISTS:
        name, show = _LISTS[result["operation"]]
        for row in result[name]:
            first, *rest = show(row)
            whose = f"  ({row['user']})" if len(result["folders"]) > 1 else ""
            yield from (first._replace(text=first.text + whose), *rest)
        if result["success"] and not result[name]:
            folders = ", ".join(folder["gate_dir"] for folder in result["folders"])
            yield Line(f"No {name}" + (f" in {folders}" if folders else ""))
    yield from (Line(f"Warning: {warning}", Tone.WARN) for warning in result["warnings"])
    if result["message"]:
        yield Line(result["message"], Tone.GOOD)
    if result["error"]:
        yield Line(f"FAILED: {result['error']}", Tone.BAD)
    if result.get("questions"):
        flags = [
            word for name in _PLACE if place[name] for word in ("--" + name.replace("_", "-"), place[name])
        ]
        words = ("agent", "answer", result["questions"][0]["id"], "TEXT")
        yield Line(f"Next: {run.commands.spell(*words, flags=flags)}", whole=True)


def _session(row: Row) -> Iterator[Line]:
    state = "STOPPED" if row["stopped"] else (row["status"] or "").replace("_", " ") or "seen"
    yield Line(f"{row['session_id']}  {state}", Tone.BAD if row["stopped"] else Tone.STRONG)
    if row["stop"]:
        yield Line(f"  {row['stop']}")
    if row["queued"]:
        yield Line(f"  messages not yet delivered: {row['queued']}")
    if row["last_seen"]:
        yield Line(f"  last check {row['last_seen']}")


def _question(row: Row) -> Iterator[Line]:
    yield Line(f"{row['id']}  {row['session_id']}", Tone.STRONG)
    yield from (Line(f"  {line}") for line in (*row["question"].splitlines(), *row["context"].splitlines()))
    yield from (Line(f"  - {choice}") for choice in row["choices"])


def _lock(row: Row) -> Iterator[Line]:
    yield Line(row["entity"], Tone.STRONG)
    until = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(row["locked_until"]))
    yield Line(f"  until {until}" + (f": {row['reason']}" if row["reason"] else ""))


def _refusal(row: Row) -> Iterator[Line]:
    yield Line(f"{row['act']} {row['target']}", Tone.STRONG)
    yield Line(f"  {row['refused_at']} by {row['rule']}" + (f" in {row['layer']}" if row["layer"] else ""))


_LISTS: dict[str, tuple[str, Callable[[Row], Iterator[Line]]]] = {
    "list": ("sessions", _session),
    "questions": ("questions", _question),
    "locks": ("locks", _lock),
    "refusals": ("refusals", _refusal),
}
