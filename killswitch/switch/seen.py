"""Which daemons a drill has seen running. A drill writes nothing on a server, so the journal keeps that."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from killswitch.model import Step
from killswitch.switch.context import Context
from killswitch.switch.steps import StepTable

_SPACE = "seen by a drill"


async def remember(context: Context, steps: Iterable[Step]) -> None:
    """Note the daemons whose pattern a drill has seen matching."""
    if found := {_key(context, step): True for step in steps if step.data.get("matches")}:
        await context.ask_journal(lambda journal: journal.update(_SPACE, found), None)


async def explain(context: Context, table: StepTable) -> None:
    """Add what drills have seen to each step whose pattern matched nothing, and was never seen by a halt."""
    if not (unseen := [step for step in table.steps if step.data.get("seen") is False]):
        return
    drilled = await context.ask_journal(lambda journal: journal.items(_SPACE), dict[str, Any]())
    for step in unseen:
        if _key(context, step) in drilled:
            detail = "nothing matched; a drill has seen it here"
            table.amend(replace(step, detail=detail, data={**step.data, "seen": True}))
        else:
            table.amend(replace(step, detail=step.detail.replace("no halt has", "no drill or halt has", 1)))


def _key(context: Context, step: Step) -> str:
    return f"{step.server} {context.targets[step.name].key}"
