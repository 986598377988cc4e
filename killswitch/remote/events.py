"""Reads the lines that the shell's `ks_emit` writes. Anything else on the stream is noise."""

import functools
import re
import time
from dataclasses import dataclass, field

NONCE_LENGTH = 12
_SHORT_LINE = 2000
_LONGEST_LINE = 4_000_000
_ESCAPES = {"%25": "%", "%0A": "\n", "%09": "\t"}
_ESCAPE = re.compile("|".join(_ESCAPES))


@dataclass(frozen=True, slots=True)
class Event:
    """One thing that a server said. Its fields are that server's text: check and escape them."""

    name: str
    fields: tuple[str, ...] = ()
    heard: float = field(default_factory=time.monotonic, compare=False)

    def padded(self, count: int) -> tuple[str, ...]:
        """Exactly `count` fields, whatever the server sent."""
        return (self.fields + ("",) * count)[:count]


@dataclass(frozen=True, slots=True)
class Outcome:
    """All that a job said. `error` is empty only if its end marker arrived."""

    events: tuple[Event, ...] = ()
    error: str = ""


def decode(line: str) -> tuple[str, ...]:
    """The fields of a line made by `ks_encode`, or none if it was cut short."""
    *fields, last = line.split("\t")
    if last != ".":
        return ()
    return tuple(_ESCAPE.sub(lambda found: _ESCAPES[found[0]], field) for field in fields)


# Most of what one server of a large fleet says, the others say too.
_decode_shared = functools.lru_cache(maxsize=256)(decode)


class EventReader:
    """Turns a stream's chunks into events, each with the nonce of its job."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, chunk: bytes) -> list[tuple[str, Event]]:
        """The events that this chunk completes."""
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        if len(self._rest) > _LONGEST_LINE:
            self._rest = b""
        found = []
        for line in lines:
            # A banner with no newline of its own may stand before the nonce.
            head, _, rest = line.decode(errors="surrogateescape").partition("\t")
            if fields := (_decode_shared if len(rest) < _SHORT_LINE else decode)(rest):
                found.append((head[-NONCE_LENGTH:], Event(fields[0], fields[1:])))
        return found
