"""What the controller keeps for a resume: undo notes that a server's disk would not take, and
the parts of an earlier resume that are still owed."""

import os
import threading
from collections.abc import Collection
from dataclasses import dataclass, field

from killswitch.journal import Journal
from killswitch.model import Halt, Level
from killswitch.remote.folder import Fact, Note
from killswitch.remote.targets import Target, owner

_VERSION = 1
_NOTES, _OWED = "undo notes", "unfinished resume"


class NoteKeeper:
    """The unsaved notes of one run of one halt on one server."""

    def __init__(self, halt: Halt, server: str) -> None:
        self._halt, self._server = halt, server
        # A retry of the same halt finds the daemon down, and must not overwrite what the first try saw.
        self._run = os.urandom(4).hex()
        self._facts: dict[Target, list[Fact]] = {}
        self._lock = threading.Lock()

    def add(self, target: Target, fact: Fact) -> None:
        """Take in an `unsaved` event: nothing for the hold itself, `up`, or a fact."""
        self._facts[target] = [*self._facts.get(target, []), fact]

    def save(self, journal: Journal, target: Target) -> None:
        """Write all that is known of a target by now, so the order of calls does not matter."""
        with self._lock:
            note = {
                "version": _VERSION,
                "server": self._server,
                "halt_id": self._halt.id,
                "owner": owner(self._halt.inventory),
                "target": target.to_note(self._halt.level),
                "facts": self._facts[target],
            }
            journal.put(_NOTES, f"{target.key}.{self._halt.id}.{self._run}", note)


def notes(journal: Journal) -> dict[str, tuple[str, Note]]:
    """Each kept note with its server, under its key in the journal."""
    found = {}
    for key, stored in journal.items(_NOTES).items():
        if described := Target.from_note(stored["target"]):
            target, level = described
            facts = [tuple(fact) for fact in stored["facts"] if fact]
            rest = tuple(fact for fact in facts if fact != ("up",))
            note = Note(target.key, stored["halt_id"], stored["owner"], target, level, ("up",) in facts, rest)
            found[key] = stored["server"], note
    return found


def drop_notes(journal: Journal, undone: Collection[tuple[str, str]]) -> None:
    """Forget the notes whose undo was verified, each named by its server and file name."""
    for key in [key for key, (server, note) in notes(journal).items() if (server, note.file_name) in undone]:
        journal.delete(_NOTES, key)


@dataclass
class Owed:
    """What no server's notes can show of an unfinished resume."""

    servers: dict[str, list[str]] = field(default_factory=dict)
    """The ids that each missed server has yet to release."""
    hooks: dict[str, Halt] = field(default_factory=dict)
    """The hooks to undo, each with the halt that ran it."""

    @classmethod
    def read(cls, journal: Journal) -> "Owed":
        """What the journal has."""
        stored = journal.items(_OWED).get("owed", {"servers": {}, "hooks": {}})
        hooks = {
            name: Halt(halt["id"], Level(halt["level"]), halt["inventory"], assets=tuple(halt["assets"]))
            for name, halt in stored["hooks"].items()
        }
        return cls(stored["servers"], hooks)

    def write(self, journal: Journal) -> None:
        """Replace what the journal has."""
        hooks = {
            name: {"id": halt.id, "level": halt.level, "inventory": halt.inventory, "assets": halt.assets}
            for name, halt in self.hooks.items()
        }
        journal.put(_OWED, "owed", {"version": _VERSION, "servers": self.servers, "hooks": hooks})
