"""`killswitch check`."""

import importlib.util
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from killswitch.cli._command import subcommand
from killswitch.cli._invocation import Invocation
from killswitch.model import Role
from killswitch.report.lines import Line, Tone, paragraphs
from killswitch.text import count

if TYPE_CHECKING:
    from killswitch.inventory import Inventory


@subcommand(
    examples="""
    killswitch check
    killswitch check -i staging.yaml
    killswitch check --schema
    """
)
@click.option("--schema", is_flag=True, help="Print the inventory's JSON Schema, for editors.")
def check(run: Invocation, schema: bool) -> int:
    """Validate the inventory.

    Connects to nothing. Exits 2 if the file has an error, or lacks something that a level needs.
    """
    if schema:
        from killswitch.inventory.schema import render

        return run.deliver(render())
    inventory = run.load()
    problems, warnings = list(_gaps(inventory)), [*inventory.warnings, *_lacking_here(inventory)]
    error = f"{count(len(problems), 'problem')} in the inventory" if problems else None
    document = {
        "inventory": inventory.name,
        "path": str(inventory.path),
        "success": not problems,
        "error": error,
        "problems": [{"file": str(inventory.path), "line": 0, "key": k, "message": m} for k, m in problems],
        "warnings": run.all_warnings(warnings),
        "counts": _counts(inventory),
    }
    verdict = Line(f"CHECK FAILED: {error}", Tone.BAD) if error else Line("CHECK PASSED", Tone.GOOD)
    failures = [Line(f"Error: {key}: {message}", Tone.BAD) for key, message in problems]
    lines = paragraphs(
        failures, [Line(f"Warning: {w}", Tone.WARN) for w in warnings], _contents(inventory), [verdict]
    )
    run.report(document, [Line(), *lines])
    return 2 if problems else 0


def _gaps(inventory: "Inventory") -> Iterator[tuple[str, str]]:
    """What loads, so that a trading halt still works, but would fail a higher level."""
    if inventory.pin_hash is None:
        remedy = "paste what `killswitch pin` prints, or write none"
        yield "pin_hash", f"it is absent, so levels 3 and 4 are refused; {remedy}"
    if not inventory.registries_declared:
        yield "registries", "it is absent, so level 4 fails; say where tokens are kept, or write none"


def _lacking_here(inventory: "Inventory") -> Iterator[str]:
    """What this machine lacks. Only warnings, so that the file can be checked where its secrets are not."""
    from killswitch.actions import hooks, venues
    from killswitch.inventory.root import PIN_VARIABLE

    told = [*venues.problems(inventory), *hooks.problems(inventory)]
    yield from told
    for name in sorted(inventory.secret_names - {PIN_VARIABLE, *re.findall(r"\w+", " ".join(told))}):
        if not os.environ.get(name):
            yield f"${{{name}}} is not set, so what needs it will fail; export it where killswitch runs"
    for registry in inventory.registries.values():
        if registry.postgres and not importlib.util.find_spec("psycopg"):
            yield f"registry {registry.name} needs psycopg; install killswitch-orchestrator[postgres]"


def _counts(inventory: "Inventory") -> dict[str, int]:
    sections = ("servers", "daemons", "registries", "env_files", "venues", "hooks")
    return {section: len(getattr(inventory, section)) for section in sections}


def _contents(inventory: "Inventory") -> Iterator[Line]:
    for section, number in _counts(inventory).items():
        if section == "daemons" and number:
            roles = [daemon.role for daemon in inventory.daemons.values()]
            yield Line("Daemons: " + ", ".join(f"{roles.count(r)} {r}" for r in Role if r in roles))
        elif number or section in ("servers", "daemons"):
            yield Line(f"{section.replace('_', ' ').capitalize()}: {number}")
