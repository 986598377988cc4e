"""The live drill: a real halt, a watch that all stays down, a real resume, and a look that all is back."""

import asyncio
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from killswitch.actions.registries import Census
from killswitch.drill.result import Stage, Timeline, check
from killswitch.model import DaemonStatus, FleetStatus, Halt, HaltResult, Kind, State, Status, Step
from killswitch.report.folding import names
from killswitch.switch import KillSwitch, tokens
from killswitch.switch.context import Context
from killswitch.switch.reading import Reading, read_fleet

NOT_ALLOWED = "This inventory does not allow live drills; in staging, set live_drills: true"
_PAUSE = 1.0


class Outset(NamedTuple):
    """The fleet before a live drill."""

    obstacle: str | None
    """Why the drill must not start: it could not tell its own changes from what is there."""
    status: FleetStatus
    releases: set[str]


async def outset(switch: KillSwitch, context: Context, halt: Halt) -> Outset:
    """Read the servers and, if the drill would restore tokens, every registry."""
    registries = list(context.inventory.registries) if tokens.revoked_by(context, [halt]) else []
    status, reading, counted = await asyncio.gather(
        switch.status_async(), _read(context), tokens.census(context, registries)
    )
    return Outset(_obstacle(reading, counted), status, _releases(reading))


def _obstacle(reading: Reading, counted: Mapping[str, Census | None]) -> str | None:
    folders = reading.folders.values()
    if reading.view.active or any(folder.others for folder in folders):
        return "A halt is active; see `killswitch status`"
    if unread := [step.server or "" for step in reading.problems if not step.ok]:
        return f"Cannot tell whether a halt is active on {names(unread, limit=6)}; a plain drill says why"
    if reading.owed.hooks or any(folder.halts or folder.notes for folder in folders):
        return "An earlier resume is unfinished; run `killswitch resume`"
    for name, found in counted.items():
        if found is None:
            return f"Cannot tell whether tokens in {name} are revoked; a plain drill says why"
        if found.revoked:
            return f"Tokens in {name} are revoked, and the drill would restore them; restore or reissue them"
    return None


async def _read(context: Context) -> Reading:
    return await read_fleet(context, list(context.inventory.servers))


@dataclass
class Live:
    """One live drill. `halt` is what it will ask for, id included."""

    switch: KillSwitch
    context: Context
    timeline: Timeline
    halt: Halt
    pin: str | None
    phrase: str | None
    halted: HaltResult | None = None
    resumed: HaltResult | None = None

    async def run(self, outset: Outset, watch: float) -> None:
        """Whatever happens after the halt has begun, the resume runs to its end."""
        working = asyncio.ensure_future(self._halt_and_resume(outset, watch))
        try:
            await asyncio.shield(working)
        except asyncio.CancelledError:
            self.context.interrupt.set()
            await working
            raise
        with self.timeline.stage(Stage.CONFIRM):
            for step in _back(outset.status, await self.switch.status_async(), self.halt):
                self.timeline.put(step)

    async def _halt_and_resume(self, outset: Outset, watch: float) -> None:
        try:
            await self._halt()
            with self.timeline.stage(Stage.WATCH):
                await self.context.unless_interrupted(self._watch(outset.status, watch))
        finally:
            await self._resume(outset.releases)

    async def _halt(self) -> None:
        # It is not interrupted: the servers would finish it anyway, in a race with the resume.
        halt = self.halt
        with self.timeline.stage(Stage.HALT):
            self.halted = await self.switch.halt_async(
                halt.level,
                assets=halt.assets,
                reason=halt.reason,
                actor=halt.actor,
                pin=self.pin,
                confirmation=self.phrase,
                halt_id=halt.id,
                on_step=self.timeline.put,
            )
            self._take(self.halted)

    async def _watch(self, before: FleetStatus, watch: float) -> None:
        until, failed = self.timeline.now + watch, set()
        while True:
            await asyncio.sleep(min(max(until - self.timeline.now, 0.0), _PAUSE))
            last = self.timeline.now >= until
            for step in _stayed(before, await self.switch.status_async()):
                key = (step.kind, step.name, step.server)
                if key not in failed and (last or not step.ok):
                    self.timeline.put(step)
                if not step.ok:  # One that came back and left again has still failed.
                    failed.add(key)
            if last:
                return

    async def _resume(self, earlier: set[str]) -> None:
        with self.timeline.stage(Stage.RESUME):
            restore = await self._may_restore(earlier)
            self.resumed = await self.switch.resume_async(
                ids=[self.halt.id],
                restore_tokens=restore,
                pin=self.pin,
                reason=self.halt.reason,
                actor=self.halt.actor,
                on_step=self.timeline.put,
            )
            self._take(self.resumed)

    async def _may_restore(self, earlier: set[str]) -> bool:
        """A resume spares what a standing halt covers. One that came and went may want its tokens dead."""
        if not tokens.revoked_by(self.context, [self.halt]):
            return False
        if _releases(await _read(self.context)) <= earlier:
            return True
        flaw = "left revoked, as someone resumed during the drill; if that is safe, resume --restore-tokens"
        self.timeline.put(check("tokens", None, flaw))
        return False

    def _take(self, result: HaltResult) -> None:
        for step in result.steps:
            self.timeline.put(step)
        if result.refused:
            self.timeline.put(check(result.action, None, f"refused: {result.error}; run it by hand"))
        self.timeline.warnings += result.warnings


def _releases(reading: Reading) -> set[str]:
    return {halt_id for folder in reading.folders.values() for halt_id in folder.released}


def _stayed(before: FleetStatus, now: FleetStatus) -> Iterator[Step]:
    """What is halted must be down, and what is not must still run."""
    ran = _running(before)
    for daemon in now.daemons:
        if daemon.halted and not daemon.spared:
            yield _expect(
                daemon, State.STOPPED, "stayed down", "it runs during the halt; hold what starts it"
            )
        elif (daemon.name, daemon.server) in ran:
            flaw = "it is down, though the halt does not cover it; see what it depends on, and start it"
            yield _expect(daemon, State.RUNNING, "kept running", flaw)
    yield from now.problems


def _back(before: FleetStatus, now: FleetStatus, halt: Halt) -> Iterator[Step]:
    ran = _running(before)
    for daemon in (daemon for daemon in now.daemons if (daemon.name, daemon.server) in ran):
        cause = "a halt holds it; see `killswitch status`" if daemon.halted else "see its log, and start it"
        yield _expect(daemon, State.RUNNING, "is back", f"it ran before the drill, and is down: {cause}")
    yield from (*now.problems, *now.unfinished)
    if any(one.id == halt.id for one in now.halts):
        yield check("halts", None, "the drill's halt is still active; run `killswitch resume`")
    elif now.halts:
        yield check("halts", None, "a halt made during the drill stays in force; see `killswitch status`")
    else:
        yield check("halts", None, "", "none is active")


def _running(status: FleetStatus) -> set[tuple[str, str]]:
    return {(daemon.name, daemon.server) for daemon in status.daemons if daemon.state is State.RUNNING}


def _expect(daemon: DaemonStatus, wanted: State, good: str, flaw: str) -> Step:
    step = Step(Kind.DAEMON, daemon.name, daemon.server, Status.DONE, held=daemon.held, detail=good)
    if daemon.state is State.UNKNOWN:
        return replace(step, status=Status.UNKNOWN, detail=daemon.detail, excused=daemon.excused)
    return step if daemon.state is wanted else replace(step, status=Status.FAILED, detail=flaw)
