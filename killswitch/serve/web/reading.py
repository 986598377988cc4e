"""Something slow to read, kept with its age. It is read only while somebody is looking."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from killswitch.serve.web.activity import Activity
from killswitch.text import printable

_SLACK = 5.0


class Reading:
    """The latest answer of `read`, which is never handed out once it is out of date."""

    def __init__(
        self, read: Callable[[], Awaitable[dict[str, Any]]], activity: Activity, pause: float
    ) -> None:
        self._read, self._activity, self.pause = read, activity, pause
        self._value: dict[str, Any] = {}
        self._error: str | None = None
        self._began = self._ended = 0.0
        self._epoch: int | None = None
        self._busy = False

    def claim(self) -> bool:
        """Whether it is time to read again. After a yes, the caller must run `take`."""
        if self._busy or (
            self._epoch == self._activity.epoch and time.monotonic() - self._ended < self.pause
        ):
            return False
        self._busy = True
        return True

    async def take(self) -> None:
        """Read, and tell those who wait."""
        began, epoch = time.monotonic(), self._activity.epoch
        try:
            self._value, self._error = await self._read(), None
        except Exception as error:
            self._value, self._error = {}, printable(f"{type(error).__name__}: {error}")
        self._began, self._ended, self._epoch, self._busy = began, time.monotonic(), epoch, False
        self._activity.notify()

    def view(self) -> dict[str, Any]:
        """`current` is false if a halt or a resume has overtaken it, or its successor is overdue."""
        age = time.monotonic() - self._began
        due_by = 2 * (self._ended - self._began) + self.pause + _SLACK
        if self._epoch != self._activity.epoch or age > due_by or self._error:
            return {"current": False, "age": None, "error": self._error}
        return {"current": True, "age": round(age, 1), "error": None, **self._value}
