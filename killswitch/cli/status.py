"""`killswitch status`."""

from typing import Any

from killswitch.cli._command import last_good_option, only_option, subcommand
from killswitch.cli._invocation import Invocation
from killswitch.model import FleetStatus
from killswitch.report.lines import Line, repeated
from killswitch.report.status import readiness_lines, status_lines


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
    import asyncio

    from killswitch.cli._readiness import readiness

    async def ask() -> tuple[FleetStatus, dict[str, Any]]:
        ready = asyncio.create_task(readiness(switch))
        return await switch.status_async(only=only), await ready

    found, ready = run.consult(ask)
    document = {**found.to_dict(), **ready, "warnings": run.all_warnings(found.warnings)}
    run.report(document, [*readiness_lines(ready), Line(), *status_lines(found, run.commands, only)])
    return found.exit_code
