"""A whole drill: its guards, its stages, its verdict, and who hears of it."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from killswitch import notify
from killswitch.drill import checks, live, passes
from killswitch.drill.result import DrillResult, Stage, Timeline, check
from killswitch.inventory import Inventory
from killswitch.journal import Journal
from killswitch.model import Halt, HaltResult, Kind, Level, Step
from killswitch.remote import Fleet
from killswitch.report.result import verdict
from killswitch.switch import KillSwitch, guards, results, rules
from killswitch.switch.board import summary
from killswitch.switch.context import Context
from killswitch.text import seconds


@dataclass(frozen=True, slots=True, kw_only=True)
class Drill:
    """What to rehearse. `halt` is the halt that is tried, or with `live`, made."""

    inventory: Inventory
    halt: Halt
    live: bool = False
    pin: str | None = field(default=None, repr=False)
    phrase: str | None = None
    watch: float = 0.0
    max_time: float | None = None
    announce: bool = False
    found: Sequence[Step] = ()
    """Checks that were made beforehand."""
    warnings: Sequence[str] = ()


async def obstacle(drill: Drill) -> str | None:
    """Why a live drill would be refused whatever its PIN, so that nobody is asked in vain."""
    with _context(drill, asyncio.Event()) as context:
        return (await live.outset(KillSwitch(drill.inventory), context, drill.halt)).obstacle


async def refuse(drill: Drill, why: str) -> DrillResult:
    """The logged result of a drill that did not start."""
    with _context(drill, asyncio.Event()) as context:
        return await _conclude(context, drill, replace(_result(drill, Timeline()), refused=True, error=why))


async def run(drill: Drill, interrupt: asyncio.Event, on_stage: Callable[[Stage], object]) -> DrillResult:
    """Once `interrupt` is set, it resumes what it has halted and fails."""
    if drill.live and (why := await _guard(drill)):
        return await refuse(drill, why)
    timeline, halt = Timeline(on_stage, warnings=list(drill.warnings)), drill.halt
    switch, outset, pulled = KillSwitch(drill.inventory, announce=_announce_the_halt), None, None
    with _context(drill, interrupt) as context:
        with timeline.stage(Stage.CHECK):
            for step in drill.found:
                timeline.put(step)
            if (
                await context.unless_interrupted(checks.run(context, halt, drill.pin, timeline))
                and drill.live
            ):
                outset = await live.outset(switch, context, halt)
        if outset and outset.obstacle:
            return await refuse(drill, outset.obstacle)
        if outset and not interrupt.is_set():
            pulled = live.Live(switch, context, timeline, halt, drill.pin, drill.phrase)
            await pulled.run(outset, drill.watch)
        return await _conclude(context, drill, _judge(drill, timeline, pulled, interrupt.is_set()))


@contextlib.contextmanager
def _context(drill: Drill, interrupt: asyncio.Event) -> Iterator[Context]:
    inventory = drill.inventory
    with contextlib.closing(Fleet(inventory, len(inventory.servers))) as fleet:
        yield Context(inventory, Journal(inventory.name), fleet, interrupt)


async def _guard(drill: Drill) -> str | None:
    if not drill.inventory.live_drills:
        return live.NOT_ALLOWED
    return await guards.check_halt(
        drill.inventory, drill.halt.level, drill.pin, drill.phrase, without_pin=False
    )


async def _announce_the_halt(inventory: Inventory, result: HaltResult) -> list[str]:
    """A remark pages nobody. The resume is told of with the drill's verdict."""
    if result.action != "halt":
        return []
    text = f"DRILL, not an incident: {verdict(result).text}, by {result.actor}; a resume follows"
    return await notify.remark(inventory, result.level, text)


def _result(drill: Drill, timeline: Timeline) -> DrillResult:
    halt = drill.halt
    return DrillResult(
        halt.id,
        halt.inventory,
        halt.level,
        Level.NONE,
        halt.assets,
        halt.actor,
        halt.reason,
        dry_run=not drill.live,
        started_at=halt.started_at,
        elapsed=timeline.now,
        steps=timeline.steps,
        warnings=tuple(timeline.warnings),
        live=drill.live,
        phases=tuple(timeline.phases),
    )


def _judge(drill: Drill, timeline: Timeline, pulled: live.Live | None, interrupted: bool) -> DrillResult:
    if drill.max_time is not None:
        timeline.put(_pace(timeline, drill.max_time))
    if interrupted:
        timeline.put(check("drill", None, "it was interrupted before its end; run it again"))
    result = _result(drill, timeline)
    result = replace(result, error=summary(result.steps))
    if pulled is None:
        return result
    return replace(
        result,
        released=pulled.resumed.released if pulled.resumed else (),
        left_running=pulled.halted.left_running if pulled.halted else (),
        time_to_stop=_time_to_stop(pulled.halted),
        time_to_recover=pulled.resumed.elapsed if pulled.resumed and pulled.resumed.success else None,
    )


def _pace(timeline: Timeline, limit: float) -> Step:
    took = timeline.now - sum(p.ended - p.began for p in timeline.phases if p.name is Stage.WATCH)
    flaw = f"the drill took {seconds(took)}, over the {limit:g}s of --max-time; --report shows where"
    return check("time", None, flaw if took > limit else "", f"{seconds(took)} of {limit:g}s")


def _time_to_stop(halted: HaltResult | None) -> float | None:
    steps = [step for step in halted.steps if step.kind in (Kind.DAEMON, Kind.RECORD)] if halted else []
    verified = [step.elapsed for step in steps if not step.excused]
    return max(verified, default=None) if all(step.ok for step in steps) else None


async def _conclude(context: Context, drill: Drill, result: DrillResult) -> DrillResult:
    active = await context.ask_journal(Journal.active, list[Halt]())
    result = replace(result, active_level=rules.highest(active))
    # Command lines are masked only as well as can be guessed, so they stay out of logs and notices.
    bare = replace(
        result, steps=tuple(replace(step, data={"phase": step.data["phase"]}) for step in result.failures)
    )
    fields = {key: value for key, value in bare.to_dict().items() if key not in ("inventory", "log_path")}
    await context.ask_journal(lambda j: j.audit("refused" if result.refused else "drill", **fields), None)
    if result.success:
        await context.ask_journal(
            lambda j: passes.note_pass(j, result.halt_id, result.level, drill.live), None
        )
    untold = await notify.send(drill.inventory, bare) if drill.live or drill.announce else []
    warnings = dict.fromkeys([*result.warnings, *untold, *results.warnings(context)])
    return replace(result, warnings=tuple(warnings), log_path=context.journal.log_path)
