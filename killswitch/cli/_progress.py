"""Results on the screen while they arrive. Free of click."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Self

from killswitch.cli._screen import Outbox, Screen
from killswitch.model import Status, Step
from killswitch.report.lines import Line, names, rows
from killswitch.report.result import failure_lines, target, total_lines

_TICK = 0.1
# With wrapping off, a row of wide characters is still one row, so that the erasing counts right.
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"

_Key = tuple[str, str, str | None]


class Progress:
    """A block that is redrawn as steps arrive, and erased for the report.

    `add` only takes note: the drawing has its own thread, and a quick halt is over before it begins.
    """

    def __init__(
        self, screen: Screen, log: Screen | None, outbox: Outbox, expected: Callable[[], Iterable[Step]]
    ) -> None:
        self.halting = True
        self.doing = "Working"
        """What the block says when it knows of no step to wait for."""
        self._screen, self._log, self._outbox, self._expected = screen, log, outbox, expected
        self._planned: dict[_Key, Step] | None = None
        self._latest: dict[_Key, Step] = {}
        self._logged: set[_Key] = set()
        self._drawn = 0
        self._over = threading.Event()
        self._drawing = threading.Lock()
        self._started = time.monotonic()

    def __enter__(self) -> Self:
        if self._screen.can_redraw or self._log:
            threading.Thread(target=self._follow, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        with self._drawing:
            self._redraw([])

    def add(self, step: Step) -> None:
        """Take note of a result. A retry's result replaces the one before."""
        self._latest[_key(step)] = step

    def show(self, lines: Iterable[Line]) -> None:
        """Print lines that stay, above the block."""
        with self._drawing:
            self._redraw([])
            self._screen.show(lines)

    def _follow(self) -> None:
        pause = _TICK
        while not self._over.wait(pause):
            began = time.thread_time()
            if self._screen.can_redraw:
                self._draw()
            elif self._log:
                self._log_new_failures(self._log)
            pause = max(_TICK, 20 * (time.thread_time() - began))  # A large fleet needs the processor more.

    def _draw(self) -> None:
        if self._planned is None:
            self._planned = {_key(step): replace(step, status=Status.PLANNED) for step in self._expected()}
        lines = self._lines(list((self._planned | self._latest.copy()).values()))
        with self._drawing:
            if not self._over.is_set() and not self._outbox.stalled:
                self._redraw(lines)

    def _lines(self, steps: list[Step]) -> list[Line]:
        waiting = names((s.server or target(s) for s in steps if s.status is Status.PLANNED), limit=4)
        failures = failure_lines(steps, halting=self.halting)
        doing = f"Waiting for {waiting}" if waiting else "Retrying" if self._log and failures else self.doing
        clock = Line(f"{doing} ({time.monotonic() - self._started:.0f}s)")
        return [Line(), *failures, *total_lines(steps, halting=self.halting), clock]

    def _redraw(self, lines: list[Line]) -> None:
        if not lines and not self._drawn:
            return
        width, height = self._screen.size()
        block = [self._screen.paint(row[:width], line.tone) for line in lines for row in rows(line, width)]
        room = max(height - 1, 6)
        if len(block) > room:  # What has scrolled off the top cannot be erased.
            block[room - 5 : -4] = ["..."]
        erase = f"\r\x1b[{self._drawn}A\x1b[J" if self._drawn else ""
        self._screen.write(erase + _NO_WRAP + "".join(row + "\n" for row in block) + _WRAP)
        self._drawn = len(block)

    def _log_new_failures(self, log: Screen) -> None:
        new = {key: s for key, s in self._latest.copy().items() if not s.ok and key not in self._logged}
        self._logged |= new.keys()
        with self._drawing:
            if new and not self._over.is_set():
                log.show(failure_lines(new.values(), halting=self.halting))


def _key(step: Step) -> _Key:
    return step.kind, step.name, step.server
