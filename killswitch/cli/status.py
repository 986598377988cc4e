"""`killswitch status` and `killswitch log`: what is halted now, and what happened before."""

import asyncio
import time
from collections.abc import Iterable
from typing import Any

import click

from killswitch.cli.invocation import Invocation
from killswitch.cli.options import last_good_option, only_option, subcommand
from killswitch.model import FleetStatus
from killswitch.report.lines import Line, Tone, names, paragraphs, repeated, short_path
from killswitch.report.log import audit_lines, timeline_lines
from killswitch.report.result import failure_lines, remark_lines, target, warning_lines
from killswitch.report.status import readiness_lines, status_lines
from killswitch.serve.client import arming
from killswitch.switch import KillSwitch
from killswitch.switch.requests import timestamp
from killswitch.threads import in_thread


@subcommand(
    examples="""
    killswitch status
    killswitch status --only london
    killswitch status --json
    """
)
@only_option
@last_good_option
def status(run: Invocation, only: tuple[str, ...], last_good: bool) -> int:
    """Show what is really halted.

    Shows the active halts, who made them and why, and each daemon's real state. Exits 1 if anything
    that should be down is not known to be, or if a resume is unfinished.
    """
    switch = run.switch(last_good=last_good, fallback=(["status", *repeated("--only", only)], []))

    async def ask() -> tuple[FleetStatus, dict[str, Any]]:
        ready = asyncio.create_task(_readiness(switch))
        return await switch.status_async(only=only), await ready

    found, ready = run.consult(ask)
    document = {**found.to_dict(), **ready, "warnings": run.all_warnings(found.warnings)}
    run.report(document, [*readiness_lines(ready), Line(), *status_lines(found, run.commands, only)])
    return found.exit_code


async def _readiness(switch: KillSwitch) -> dict[str, Any]:
    """Whether this controller is armed, and when a drill last passed here."""
    armed, drill = await asyncio.gather(
        in_thread(lambda: arming(switch.inventory)), in_thread(lambda: _last_drill(switch))
    )
    return {**armed.to_dict(), "last_drill": drill}


def _last_drill(switch: KillSwitch) -> dict[str, Any] | None:
    try:
        at = float(switch.journal.items("drill")["last_pass"]["at"])
        return {"at": timestamp(at), "age": max(round(time.time() - at), 0)}
    except (LookupError, TypeError, ValueError, OverflowError, OSError):
        return None


_RECENT = 20


@subcommand(
    examples="""
    killswitch log
    killswitch log -n 100 --json
    killswitch log --fleet
    killswitch log --fleet --halt ID
    """
)
@click.option("--fleet", is_flag=True, help="Build one timeline from the servers' records, whoever halted.")
@click.option("--halt", "halt_id", metavar="ID", help="Just what concerns this halt.")
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"The last N entries. Default: {_RECENT}, or all with --fleet or --halt.",
)
@last_good_option
def log(run: Invocation, fleet: bool, halt_id: str | None, limit: int | None, last_good: bool) -> int:
    """Read the audit trail.

    Shows this machine's log, oldest first. With --fleet, exits 1 if a server could not be read.
    """
    switch = run.switch(last_good=last_good)
    if fleet:
        return _timeline(run, switch, halt_id, limit)
    journal = switch.journal
    entries = journal.read_log(limit or (None if halt_id else _RECENT), halt_id)
    warnings = journal.take_warnings()
    document = {"inventory": switch.inventory.name, "success": True, "error": None, "entries": entries}
    document |= {"log_path": journal.log_path, "warnings": run.all_warnings(warnings)}
    place = Line(f"Log: {short_path(journal.log_path)}", whole=True)
    lines = paragraphs(_or_nothing(audit_lines(entries), halt_id), warning_lines(warnings), [place])
    run.report(document, [Line(), *lines])
    return 0


def _timeline(run: Invocation, switch: KillSwitch, halt_id: str | None, limit: int | None) -> int:
    entries, problems = run.consult(lambda: switch.history_async(halt_id))
    entries = entries[-limit:] if limit else entries
    missing = names((step.server or target(step) for step in problems if not step.ok), limit=6)
    error = f"could not read {missing}" if missing else None
    document = {"inventory": switch.inventory.name, "success": not error, "error": error, "entries": entries}
    document |= {"problems": [step.to_dict() for step in problems], "warnings": run.warnings}
    lines = paragraphs(
        _or_nothing(timeline_lines(entries), halt_id),
        failure_lines(problems, halting=False),
        remark_lines(problems),
        [Line(f"LOG INCOMPLETE: {missing}", Tone.BAD)] if missing else [],
    )
    run.report(document, [Line(), *lines])
    return int(bool(missing))


def _or_nothing(lines: Iterable[Line], halt_id: str | None) -> list[Line]:
    return list(lines) or [Line(f"No entry names the halt {halt_id}." if halt_id else "No entries.")]
