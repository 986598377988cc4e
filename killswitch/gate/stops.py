"""Which sessions are stopped, and who descends from whom.

A stop is a file in `stops/`. That it exists is all that counts, so no damage to it can lift the stop.
A check looks up the session's ancestors, so a child born during a stop cannot slip past it.
"""

import json
import os
from collections import namedtuple

from killswitch.gate import files
from killswitch.gate.errors import StopInterrupt

DEEPEST = 50
_CACHED = 4096


class StopAck(namedtuple("StopAck", "source session_id reason timestamp")):
    """One stop of one session, as the STOP_ACK log has it."""

    source: str
    session_id: str
    reason: str
    timestamp: str


class Stops:
    """The stop state in one folder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._chains: dict[str, list[str]] = {}  # A session's ancestors never change once it has any.

    def marker(self, session_id: str) -> str:
        """The file that stops this session."""
        return f"{self._folder}/stops/{files.file_name(session_id)}"

    def find(self, session_id: str) -> StopInterrupt | None:
        """The stop that applies, the session's own first. Raises if the state cannot be read."""
        name = files.file_name(session_id)
        if files.exists(marker := f"{self._folder}/stops/{name}"):
            return _interrupt(marker, f"session {session_id} stopped")
        for ancestor in self._ancestors(name):
            if files.exists(marker := self.marker(ancestor)):
                return _interrupt(marker, f"session {session_id} stopped with its ancestor {ancestor}")
        return None

    def link(self, child: str, parent: str) -> None:
        """From now on a stop of `parent`, or of its ancestors, stops `child`."""
        chain = [parent, *self._ancestors(files.file_name(parent))]
        if len(chain) > DEEPEST:
            raise ValueError(f"sessions nest more than {DEEPEST} deep; look for an agent that spawns itself")
        files.replace(f"{self._folder}/parents/{files.file_name(child)}", files.encode(ancestors=chain))

    def stopped(self) -> list[str]:
        """The sessions that have a stop of their own, as far as their files still say."""
        folder = f"{self._folder}/stops"
        names = os.listdir(folder) if files.exists(folder) else []
        acks = (_read_ack(f"{folder}/{name}") for name in names if not name.endswith(".tmp"))
        return [ack.session_id for ack in acks if ack]

    def _ancestors(self, name: str) -> list[str]:
        if chain := self._chains.get(name):
            return chain
        path = f"{self._folder}/parents/{name}"
        data = files.read(path)
        if data is None:
            return []
        if len(self._chains) >= _CACHED:
            self._chains.clear()
        chain = self._chains[name] = _parse_chain(path, data)
        return chain


def _parse_chain(path: str, data: bytes) -> list[str]:
    try:
        match json.loads(data):
            case {"version": 1, "ancestors": [_, *_] as chain}:
                return [files.required(ancestor, "session id") for ancestor in chain]
    except (ValueError, RecursionError):
        pass
    raise ValueError(f"{path} is damaged")


def _read_ack(marker: str) -> StopAck | None:
    try:
        fields = json.loads(files.read(marker) or b"")
        return StopAck(*(str(fields[name]) for name in StopAck._fields))
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def _interrupt(marker: str, what: str) -> StopInterrupt:
    ack = _read_ack(marker) or StopAck("", "", f"the details in {marker} cannot be read", "")
    return StopInterrupt(ack.reason, ack.source, ack.timestamp).about(what)
