"""The steps of one run, and how a server's events settle them. A step that never reports is unknown."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from killswitch.inventory import Server
from killswitch.model import Kind, Status, Step
from killswitch.remote import Event
from killswitch.text import count, printable

OnStep = Callable[[Step], object]
OVERTAKEN = "a new halt arrived during the resume"
_VERDICTS = {status.value: status for status in (Status.DONE, Status.ALREADY, Status.FAILED, Status.UNKNOWN)}


class StepTable:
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


class Verdicts:
    """`steps` is the record's step, then one for each of the job's targets."""

    def __init__(self, server: Server, steps: Sequence[Step], table: StepTable) -> None:
        self._server, self._table = server, table
        self.steps = {"record": steps[0], **{str(n): step for n, step in enumerate(steps[1:])}}
        self._open = dict(self.steps)
        self.running: set[str] = set()
        """The targets that the server saw still running when it gave up on them."""

    def take(self, event: Event) -> None:
        """Read a `step` event. After a cut connection the first verdict stands."""
        number, word, held, detail, running = event.padded(5)
        if word in _VERDICTS:
            if running == "1" and word == Status.FAILED:
                self.running.add(number)
            self.give(number, _VERDICTS[word], detail, held=held == "1")

    def give(
        self, number: str, status: Status, detail: str, *, held: bool = False, spared: bool = False
    ) -> None:
        """Settle one step, unless it is settled."""
        if planned := self._open.pop(number, None):
            step = replace(planned, status=status, detail=printable(detail), held=held, spared=spared)
            # Being retired excuses a server's silence, never a daemon that is seen to run.
            self._table.put(step if number in self.running else excuse(step, self._server))

    def close(self, status: Status, detail: str) -> None:
        """Settle all that is still open."""
        for number in list(self._open):
            self.give(number, status, detail or f"{self._server.name} did not report it")


def excuse(step: Step, server: Server) -> Step:
    """A retired server's failure is shown, but does not fail the run."""
    if step.ok or not server.retired:
        return step
    return replace(step, excused=True, detail=printable(f"retired ({server.retired}): {step.detail}"))
