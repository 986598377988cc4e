"""The steps of one run, each of which counts as unknown until it has reported."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from killswitch.model import Kind, Status, Step
from killswitch.text import count

OnStep = Callable[[Step], object]


class Board:
    """Keeps the latest word on each step, in the order that they were planned."""

    def __init__(self, on_step: OnStep | None = None) -> None:
        self._steps: dict[tuple[Kind, str, str | None], Step] = {}
        self._on_step = on_step
        self._began = time.monotonic()

    @property
    def elapsed(self) -> float:
        """Seconds since the run began."""
        return time.monotonic() - self._began

    @property
    def steps(self) -> tuple[Step, ...]:
        """Every step as it stands."""
        return tuple(self._steps.values())

    def expect(self, steps: Iterable[Step]) -> None:
        """Add steps that have yet to report."""
        for step in steps:
            self._steps.setdefault(_key(step), step)

    def get(self, step: Step) -> Step:
        """The latest word on this step."""
        return self._steps[_key(step)]

    def put(self, step: Step) -> None:
        """Take a step's result. A retry that finds it `already` does not hide that this run did it."""
        earlier = self._steps.get(_key(step))
        if earlier and earlier.status is Status.DONE and step.status is Status.ALREADY:
            return
        step = self._steps[_key(step)] = replace(step, elapsed=step.elapsed or self.elapsed)
        if self._on_step:
            with contextlib.suppress(Exception):  # A front end's fault must not stop a halt.
                self._on_step(step)

    def close(self, why: str) -> None:
        """Whatever has not reported is unknown."""
        for step in self.steps:
            if step.status is Status.PLANNED:
                self.put(replace(step, status=Status.UNKNOWN, detail=why))


def summary(steps: Sequence[Step]) -> str | None:
    """`1 of 9 steps is unknown`, or None if all went well."""
    bad = Counter(step.status for step in steps if not step.ok)
    failed, unknown = bad[Status.FAILED], bad[Status.UNKNOWN]
    total, verb = count(len(steps), "step"), "is" if unknown == 1 else "are"
    if failed:
        return f"{failed} of {total} failed" + (f", and {unknown} {verb} unknown" if unknown else "")
    return f"{unknown} of {total} {verb} unknown" if unknown else None


def _key(step: Step) -> tuple[Kind, str, str | None]:
    return step.kind, step.name, step.server
