"""A job as an installed helper takes it: one line of data. install/request.sh is the other end."""

import functools
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

from killswitch.model import Level
from killswitch.remote.targets import Target

Value = str | tuple[Target, ...]
_ESCAPES = str.maketrans({"%": "%25", "\n": "%0A", "\t": "%09"})


@dataclass(frozen=True, slots=True)
class Request:
    """No value may hold a tab or a line break: it is JSON, a list of words, or `escaped`."""

    verb: str
    fields: tuple[tuple[str, Value], ...] = ()

    @classmethod
    def of(cls, verb: str, **fields: Value) -> "Request":
        """Empty fields are left out."""
        return cls(verb, tuple((name, value) for name, value in fields.items() if value))

    def line(self, nonce: str) -> str:
        """The nonce, the verb and each `NAME=VALUE`, with tabs between them."""
        values = (f"{name}={v if isinstance(v, str) else target_words(v)}" for name, v in self.fields)
        return "\t".join([nonce, self.verb, *values]) + "\n"


@functools.lru_cache(maxsize=1024)
def target_words(targets: tuple[Target, ...]) -> str:
    """Each target's key, and a hash that shows whether the helper has the same definition."""
    return " ".join(f"{one.key}:{digest(one.to_note(Level.NONE))}" for one in targets)


def digest(thing: object) -> str:
    """A short hash of something from the inventory."""
    return hashlib.sha256(ascii(thing).encode()).hexdigest()[:16]


def escaped(text: str) -> str:
    """Free text as a value."""
    return text.translate(_ESCAPES)


def numbers(flags: Iterable[bool]) -> str:
    """The numbers of the targets whose flag is set."""
    return " ".join(str(number) for number, flag in enumerate(flags) if flag)
