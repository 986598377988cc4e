"""The halts and resumes of a running `serve`, as the page and /metrics watch them."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from killswitch.model import Halt, HaltResult, Level, Step

if TYPE_CHECKING:
    from killswitch.switch import KillSwitch

BUCKETS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)


@dataclass(eq=False, slots=True)
class Run:
    """One halt or resume, while it runs and after."""

    action: str
    actor: str
    halt: Halt | None = None
    steps: list[Step] = field(default_factory=list)
    result: HaltResult | None = None
    ended: float | None = None
    """By the monotonic clock. Set with no `result` if the run broke off."""


@dataclass(slots=True)
class Tally:
    """Totals since `serve` started."""

    halts: Counter[tuple[int, bool]] = field(default_factory=Counter)
    """By level and success."""
    within: Counter[float] = field(default_factory=Counter)
    """The halts that took no longer than each bucket."""
    seconds: float = 0.0
    failed_steps: int = 0
    last_seconds: float | None = None
    last_failed_steps: int = 0

    def add(self, result: HaltResult) -> None:
        """Count one halt."""
        self.halts[int(result.level), result.success] += 1
        self.within.update(bucket for bucket in BUCKETS if result.elapsed <= bucket)
        self.last_seconds, self.last_failed_steps = result.elapsed, len(result.failures)
        self.seconds += result.elapsed
        self.failed_steps += self.last_failed_steps


class Activity:
    """Runs halts and resumes for every front end, and lets others watch."""

    def __init__(self) -> None:
        self.runs: list[Run] = []
        """Those under way, and those that ended since the latest began."""
        self.tally = Tally()
        self.version = 0
        """Rises whenever there is something new to show."""
        self.epoch = 0
        """Rises whenever the fleet may have changed, so that what was read before is out of date."""
        self._news = asyncio.Event()

    async def halt(self, switch: "KillSwitch", level: Level, **keywords: Any) -> HaltResult:
        """`switch.halt_async`, watched."""
        run, theirs = Run("halt", keywords.get("actor") or ""), keywords.pop("on_accept", None)

        def accepted(halt: Halt, journaled: bool) -> None:
            if theirs:
                theirs(halt, journaled)
            run.halt, run.actor = halt, halt.actor
            if not keywords.get("dry_run"):
                self._show(run)

        result = await self._watch(run, partial(switch.halt_async, level, on_accept=accepted), keywords)
        if not result.refused and not result.dry_run:
            self.tally.add(result)
        return result

    async def resume(self, switch: "KillSwitch", **keywords: Any) -> HaltResult:
        """`switch.resume_async`, watched."""
        return await self._watch(Run("resume", keywords.get("actor") or ""), switch.resume_async, keywords)

    def touch(self) -> None:
        """Say that the fleet may have changed."""
        self.epoch += 1
        self.notify()

    def notify(self) -> None:
        """Wake those who wait for news."""
        self.version += 1
        self._news.set()
        self._news.clear()

    async def news(self, after: int, patience: float) -> None:
        """Return when `version` is no longer `after`, or after `patience` seconds."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while self.version == after:
                    await self._news.wait()

    async def _watch(
        self, run: Run, act: Callable[..., Awaitable[HaltResult]], keywords: dict[str, Any]
    ) -> HaltResult:
        if keywords.get("dry_run"):
            return await act(**keywords)
        theirs = keywords.pop("on_step", None)

        def stepped(step: Step) -> None:
            self._show(run)
            run.steps.append(step)
            self.notify()
            if theirs:
                theirs(step)

        try:
            run.result = await act(on_step=stepped, **keywords)
            if not run.result.refused:
                self._show(run)
            return run.result
        finally:
            run.ended = time.monotonic()
            if run in self.runs:
                self.touch()

    def _show(self, run: Run) -> None:
        if run not in self.runs:
            self.runs = [*(other for other in self.runs if other.ended is None), run]
            self.touch()
