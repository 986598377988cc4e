"""`killswitch status`."""

import asyncio
import time
from typing import Any

from killswitch.cli.invocation import Invocation
from killswitch.cli.options import last_good_option, only_option, subcommand
from killswitch.model import FleetStatus
from killswitch.report.lines import Line, repeated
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
