"""A server's state folder, as its survey events describe it. Nothing in it is taken on trust."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from killswitch.model import Halt, Level
from killswitch.remote import records
from killswitch.remote.events import Event, decode
from killswitch.remote.targets import Target, owner

_NOTE_NAME = re.compile(
    rf"([0-9a-f]{{16}}|record)\.({records.HALT_ID.pattern})\.([0-9a-f]{{8}})(?:(\.up)|\.fact\.(.*))?"
)
BUSY = "a halt is still at work there; resume again when it has finished"

Fact = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Note:
    """One halt's hold on one target. `target` is None if a full disk kept only the name."""

    key: str
    halt_id: str
    owner: str
    target: Target | None = None
    level: Level = Level.NONE
    running: bool = False
    facts: tuple[Fact, ...] = ()
    trusted: bool = True

    @property
    def file_name(self) -> str:
        """Its name in `undo/`."""
        return f"{self.key}.{self.halt_id}.{self.owner}"

    def merged(self, other: "Note") -> "Note":
        """What two copies of one note say together."""
        return replace(
            self,
            target=self.target or other.target,
            level=max(self.level, other.level),
            running=self.running or other.running,
            facts=tuple(dict.fromkeys(self.facts + other.facts)),
            trusted=self.trusted and other.trusted,
        )


@dataclass(slots=True)
class Folder:
    """The halts, releases and notes on one server."""

    halts: dict[str, Halt] = field(default_factory=dict)
    """The records of our inventory, and those whose inventory cannot be told."""
    others: list[Halt] = field(default_factory=list)
    released: set[str] = field(default_factory=set)
    notes: dict[str, Note] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    whole: bool = False
    """The server listed all of it. Without that, a halt or a note may be missing here."""

    def add_note(self, note: Note) -> None:
        """Take in a note, or a part of one."""
        known = self.notes.get(note.file_name)
        self.notes[note.file_name] = known.merged(note) if known else note


def read(events: Sequence[Event], inventory_name: str) -> Folder:
    """The folder that these events describe."""
    names = {event.name for event in events}
    folder, halts = Folder(whole="listed" in names and names.isdisjoint(("unreadable", "busy"))), {}
    for event in events:
        name = event.padded(1)[0]
        if event.name == "released":
            folder.released.update(name.removesuffix(".json") for name in event.fields)
        elif event.name == "unreadable":
            folder.faults.append(f"cannot read {name}; set sudo: true")
        elif event.name == "busy":
            folder.faults.append(BUSY)
        elif event.name == "record" and (halt := records.decode(name, "".join(event.fields[1:]))):
            halts[name] = halt
        elif event.name == "record":
            folder.faults.append(f"halts/{name} is not named like a record; check it and remove it by hand")
        elif event.name in ("note", "foreign") and (named := _NOTE_NAME.fullmatch(name)):
            folder.add_note(_note(named, event))
    _sort_halts(folder, halts.values(), inventory_name)
    return folder


def _note(named: re.Match[str], event: Event) -> Note:
    note = Note(named[1], named[2], named[3], running=bool(named[4]), trusted=event.name == "note")
    # A note that a full disk left empty gets its first line from a later try.
    described = [found for line in event.fields[1:] if (found := Target.from_note(line))]
    target, level = described[0] if described and described[0][0].key == note.key else (None, Level.NONE)
    lines = [named[5].replace("%2F", "/")] if named[5] else event.fields[1:]
    return replace(note, target=target, level=level, facts=tuple(filter(None, map(decode, lines))))


def _sort_halts(folder: Folder, halts: Iterable[Halt], inventory_name: str) -> None:
    marks = [folder.notes.pop(name) for name, note in list(folder.notes.items()) if note.key == "record"]
    foreign = {mark.halt_id for mark in marks if mark.owner != owner(inventory_name)}
    for halt in halts:
        if halt.inventory == inventory_name or not (halt.inventory or halt.id in foreign):
            folder.halts[halt.id] = halt
        else:
            folder.others.append(halt)
