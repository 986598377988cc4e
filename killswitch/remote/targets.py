"""A daemon or an env file as a server knows it: enough to stop it, and to undo that with no inventory."""

import functools
import hashlib
import json
import re
from dataclasses import dataclass, field, replace

from killswitch.inventory import Daemon, EnvFile
from killswitch.inventory.sections.managers import MANAGERS
from killswitch.model import Kind, Level, Role

NOTE_VERSION = 1
ENV_FILE = "env_file"
CLASSES = {manager.kind: manager for manager in MANAGERS}
_MEMBER, _MEMBER_KEY = "\0", "\1"
"""lib/members.sh fills these in."""


@dataclass(frozen=True, slots=True)
class Target:
    """`key` says which thing it is, whatever an inventory calls it. Holds are filed under it."""

    name: str
    key: str
    manager: str
    fields: dict[str, str] = field(hash=False)
    role: Role = Role.SERVICE
    grace: float = 0.0
    last: bool = False

    @classmethod
    def of(cls, thing: Daemon | EnvFile) -> "Target":
        """The target for an entry of the inventory."""
        if isinstance(thing, EnvFile):
            return cls(thing.path, _key(ENV_FILE, thing.path), ENV_FILE, {"path": thing.path})
        manager = thing.manager
        key = _key(manager.kind, *manager.identity())
        ignored = {"leftovers": "ignore"} if thing.leftovers == "ignore" or manager.contained else {}
        flags = {
            "scheduled": thing.scheduled,
            "watch": thing.watch is True,
            "unwatched": thing.watch is False,
        }
        fields = manager.fields() | ignored | {name: "1" for name, is_set in flags.items() if is_set}
        return cls(thing.name, key, manager.kind, fields, thing.role, thing.grace, thing.last)

    @property
    def daemon(self) -> str:
        """Its name in the inventory. A member of a set is called SET/MEMBER."""
        return self.name.partition("/")[0] if self.fields.get("parent") else self.name

    def member(self) -> tuple["Target", str]:
        """Any member of this set, and the text whose hash is its key. The server fills in which."""
        manager = CLASSES[self.manager]
        own = dict.fromkeys(("match", "source", "set", "no_process"), "")
        fields = {**self.fields, **own, manager.named_by: _MEMBER, "parent": self.key}
        identity = json.dumps([self.manager, *(fields[name] for name in manager.identified_by)])
        return replace(self, name=f"{self.name}/{_MEMBER}", key=_MEMBER_KEY, fields=fields), identity

    @property
    def kind(self) -> Kind:
        """The kind of its steps."""
        return Kind.ENV_FILE if self.manager == ENV_FILE else Kind.DAEMON

    def to_note(self, level: Level) -> str:
        """The first line of its undo note."""
        described = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return json.dumps({"version": NOTE_VERSION, "level": level, **described}, separators=(",", ":"))

    @classmethod
    def from_note(cls, line: str) -> "tuple[Target, Level] | None":
        """The reverse of `to_note`, or None for anything else: the line comes from a server."""
        try:
            note = json.loads(line)
            fields = {name: _text(value) for name, value in note["fields"].items()}
            role, grace = Role(note["role"]), min(max(0.0, float(note["grace"])), 86400.0)
            target = cls(
                _text(note["name"]), note["key"], note["manager"], fields, role, grace, bool(note["last"])
            )
            usable = (
                note["version"] == NOTE_VERSION
                and (target.manager in CLASSES or target.manager == ENV_FILE)
                and re.fullmatch("[0-9a-f]{16}", target.key)
                and all(re.fullmatch("[a-z_]+", name) for name in fields)
            )
            return (target, Level(note["level"])) if usable else None
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
            return None


@functools.cache
def owner(inventory_name: str) -> str:
    """An inventory's name in a form that fits in a file name."""
    return _key(inventory_name)[:8]


def _key(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return value
