"""The last drill that passed, as the journal keeps it for `status` and the metrics."""

import time

from killswitch.journal import Journal
from killswitch.model import Level

_SPACE, _VERSION = "drill", 1


def note_start(journal: Journal) -> bool:
    """Note that a drill began. False if the journal would not take it."""
    return journal.put(_SPACE, "last_start", {"version": _VERSION, "at": time.time()})


def note_pass(journal: Journal, drill_id: str, level: Level, live: bool) -> None:
    """Note that a drill has just passed."""
    passed = {"version": _VERSION, "at": time.time(), "id": drill_id, "level": int(level), "live": live}
    journal.put(_SPACE, "last_pass", passed)
