"""Telling people about an alert that did not halt, without letting a storm become a storm of notices."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from killswitch import notify
from killswitch.model import Level
from killswitch.threads import in_thread

if TYPE_CHECKING:
    from killswitch.switch import KillSwitch

_QUIET_FOR = 600.0
_MOST_SUBJECTS = 10_000
_MOST_UNDER_WAY = 20
_MOST_SENTENCES = 10
_PATIENCE = 60.0


class Remarks:
    """Each subject is logged and announced at most once in ten minutes."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._made: dict[str, float] = {}
        self._under_way = 0

    def due(self, subject: str) -> bool:
        """Whether to speak of this now. A yes starts its quiet time."""
        now = time.monotonic()
        if subject in self._made and now - self._made[subject] < _QUIET_FOR:
            return False
        self._made.pop(subject, None)
        self._made[subject] = now
        if len(self._made) > _MOST_SUBJECTS:
            del self._made[next(iter(self._made))]
        return True

    async def make(self, switch: "KillSwitch", source: str, level: Level, sentences: list[str]) -> None:
        """Log the sentences, and send them as one notice."""
        more = len(sentences) - _MOST_SENTENCES
        text = " ".join([*sentences[:_MOST_SENTENCES], *([f"And {more} more."] if more > 0 else [])])
        self._say(text)
        await in_thread(lambda: switch.journal.audit("alert", source=source, detail=text))
        if self._under_way >= _MOST_UNDER_WAY:
            self._say("that notice was not sent: too many are waiting for a notifier")
            return
        self._under_way += 1
        try:
            for warning in await notify.remark(switch.inventory, level, text, patience=_PATIENCE):
                self._say(warning)
        finally:
            self._under_way -= 1
