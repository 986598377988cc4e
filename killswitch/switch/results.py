"""Makes the HaltResult of a run, logs it, and has people told."""

import asyncio
import importlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from killswitch.inventory import Inventory
from killswitch.model import Halt, HaltResult, Level
from killswitch.plan import Plan
from killswitch.switch.board import Board, summary
from killswitch.switch.context import Context, own_fault

if TYPE_CHECKING:
    from killswitch.switch.resuming import Resuming

Announce = Callable[[Inventory, HaltResult], Awaitable[Sequence[str]]]

_IMPORT_WAIT = 15.0


def of_halt(halt: Halt, plan: Plan, board: Board, active: Level) -> HaltResult:
    """The result of a halt."""
    steps = board.steps
    error = summary(steps)
    spared = (step.name for step in steps if step.spared)
    result = _signed(halt, halt.inventory, halt.level, active, board)
    return replace(
        result,
        assets=halt.assets,
        only=halt.only,
        error=error and "; ".join([error, *(fault.detail for fault in plan.faults)]),
        left_running=tuple(dict.fromkeys([*plan.left_running, *spared])),
        warnings=(*plan.warnings, *result.warnings),
    )


def of_resume(inventory: Inventory, resuming: "Resuming", board: Board) -> HaltResult:
    """The result of a resume."""
    wish = resuming.agenda.wish
    result = _signed(wish.signed, inventory.name, resuming.agenda.level, resuming.active_level, board)
    return replace(result, action="resume", assets=wish.assets, only=wish.only, released=resuming.ids)


def unstarted(result: HaltResult, refusal: str | None) -> HaltResult:
    """The result of a run that was refused, or with no refusal, of a dry run."""
    if refusal:
        return replace(result, refused=True, error=refusal, released=(), left_running=(), warnings=())
    return replace(result, dry_run=True)


async def log_the_start(context: Context, halt: Halt, signalled: asyncio.Event) -> None:
    """The audit log loads structlog, so its first entry waits until the signals are out."""
    await signalled.wait()
    fields = {"level": int(halt.level), "assets": halt.assets, "actor": halt.actor, "reason": halt.reason}
    await _log(context, "halt_started", halt_id=halt.id, **fields)


async def conclude(context: Context, result: HaltResult, announce: Announce | None = None) -> HaltResult:
    """Log the result, then send the notices of a run that did something."""
    event = "refused" if result.refused else "dry_run" if result.dry_run else result.action
    result = replace(result, warnings=(*result.warnings, *warnings(context)))
    fields = {key: value for key, value in result.to_dict().items() if key not in ("inventory", "log_path")}
    await _log(context, event, **fields)
    result = replace(result, log_path=context.journal.log_path)
    if event == result.action and (context.inventory.notify or announce):
        for warning in await _tell(announce or _notify, context.inventory, result):
            context.warn(warning)
            await _log(context, "notice_failed", halt_id=result.halt_id, error=warning)
    return replace(result, warnings=tuple(dict.fromkeys([*result.warnings, *warnings(context)])))


def warnings(context: Context) -> tuple[str, ...]:
    """The run's and the journal's warnings, each once."""
    return tuple(dict.fromkeys([*context.warnings, *context.journal.take_warnings()]))


async def _log(context: Context, event: str, /, **fields: object) -> None:
    # On an overloaded controller the import alone can use up the journal's time, and the entry is lost.
    await context.ask_journal(lambda _: importlib.import_module("structlog"), None, _IMPORT_WAIT)
    await context.ask_journal(lambda journal: journal.audit(event, **fields), None)


async def _tell(announce: Announce, inventory: Inventory, result: HaltResult) -> Sequence[str]:
    try:
        return await announce(inventory, result)
    except Exception as error:
        return [f"the notices may not have gone out: {own_fault(error)}"]


async def _notify(inventory: Inventory, result: HaltResult) -> Sequence[str]:
    from killswitch import notify

    return await notify.send(inventory, result)


def _signed(signed: Halt, inventory: str, level: Level, active: Level, board: Board) -> HaltResult:
    steps = board.steps
    result = HaltResult(signed.id, inventory, level, active, elapsed=board.elapsed, steps=steps)
    cautions = (f"{step.name}: {step.data['warning']}" for step in steps if step.data.get("warning"))
    return replace(
        result,
        warnings=tuple(cautions),
        actor=signed.actor,
        reason=signed.reason,
        started_at=signed.started_at,
        error=summary(steps),
    )
