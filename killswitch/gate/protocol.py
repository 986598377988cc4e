"""The stop protocol: the check before a tool call, stops that are acknowledged, and hands-off locks."""

import contextlib
import json
import os
from collections.abc import Iterator

from killswitch.gate import files, last_seen
from killswitch.gate.errors import HandsOffError, StopInterrupt, now
from killswitch.gate.halts import check_agents
from killswitch.gate.hands_off import HandsOffEntry, LockRegistry, new_entry
from killswitch.gate.stops import StopAck, Stops, ack_log_holds, ack_log_size, append_ack, last_acks

TYPE_CHECKING = False  # The hook runs before every tool call, and `typing` is slow to load.
if TYPE_CHECKING:
    from typing import Any

__all__ = ["HandsOffEntry", "StopAck", "StopProtocol"]

DAY = 86400
Path = str | os.PathLike[str]


class StopProtocol:
    """Stops and locks, shared by every process that uses the same files.

    The stop state lives beside the log. Both files default to `KILLSWITCH_GATE_DIR`.
    """

    def __init__(self, ack_log_path: Path | None = None, registry_path: Path | None = None) -> None:
        default = files.gate_dir()
        self.ack_log_path = _absolute(ack_log_path or f"{default}/stop_ack.jsonl")
        self.registry_path = _absolute(registry_path or f"{default}/hands_off.json")
        self._folder = os.path.dirname(self.ack_log_path)
        self._intent = f"{self._folder}/full_stop.json"
        self._stops = Stops(self._folder)
        self._registry = LockRegistry(self.registry_path)

    def pre_tool_check(self, session_id: str, entity: str | None = None) -> None:
        """Raise `StopInterrupt` if the session or the fleet's agents are stopped, else `HandsOffError`
        if `entity` is locked."""
        check_agents()
        last_seen.note(self._folder, files.required(session_id, "session id"))
        if stop := self.find_stop(session_id):
            raise stop
        if entity is not None and (lock := self._find_lock(entity)):
            raise lock

    def is_stopped(self, session_id: str) -> bool:
        """Whether the session or one of its ancestors is stopped, or the state cannot be read."""
        return self.find_stop(files.required(session_id, "session id")) is not None

    def acknowledge_stop(self, source: str, session_id: str, reason: str = "") -> StopAck:
        """Stop the session and its descendants, and log it. If this raises, try `is_stopped`: the stop
        comes first, and holds even when the log cannot be written."""
        ack = _new_ack(source, session_id, reason)
        marker, line = self._stops.marker(session_id), files.encode(**ack._asdict())
        files.touch(marker)
        with self._writing(strict=False):
            files.replace(marker, line)
            append_ack(self.ack_log_path, line)
        return ack

    def clear_stop(self, session_id: str) -> bool:
        """Lift the session's own stop; False if it had none. An ancestor's stop and a fleet halt stay."""
        with self._writing():
            return files.remove(self._stops.marker(files.required(session_id, "session id")))

    def read_ack_log(self, limit: int = 100) -> "list[dict[str, Any]]":
        """The last entries, oldest first."""
        self._settle()
        return last_acks(self.ack_log_path, limit)

    def add_hands_off(self, entity: str, reason: str = "", lock_seconds: float = DAY) -> HandsOffEntry:
        """Lock `entity` for every session. A longer lock that is already there keeps its end."""
        entry = new_entry(entity, reason, lock_seconds)
        self._settle()
        return self._registry.add(entry)

    def is_hands_off(self, entity: str) -> bool:
        """Whether `entity` is locked, or the registry cannot be opened."""
        try:
            self._settle()
        except (OSError, ValueError):
            return True
        return self._find_lock(entity) is not None

    def list_hands_off(self) -> list[HandsOffEntry]:
        """The locks that have not expired."""
        self._settle()
        return self._registry.active()

    def remove_hands_off(self, entity: str) -> bool:
        """False if it was not locked."""
        self._settle()
        return self._registry.remove(entity)

    def full_stop(
        self, session_id: str, entity: str, source: str, reason: str = "", lock_seconds: float = DAY
    ) -> tuple[StopAck, HandsOffEntry]:
        """Stop the session and lock the entity: both or neither, even across a crash."""
        ack, entry = _new_ack(source, session_id, reason), new_entry(entity, reason, lock_seconds)
        marker = self._stops.marker(session_id)
        with self._writing():
            start, earlier = ack_log_size(self.ack_log_path), files.exists(marker)
            # From this write on, whoever next uses the folder finishes the work if we die.
            paths = {"log": self.ack_log_path, "start": start, "registry": self.registry_path}
            files.replace(self._intent, files.encode(ack=ack, lock=entry, **paths))
            try:
                return ack, self._carry_out(ack, entry, self.ack_log_path, start, self.registry_path)
            except OSError:
                self._take_back(start, None if earlier else marker)
                raise

    def find_stop(self, session_id: str) -> StopInterrupt | None:
        """The stop that applies to the session, with its reason and source, or None."""
        try:
            self._settle()
            return self._stops.find(session_id)
        except (OSError, ValueError) as error:
            reason = f"its stop state cannot be read ({error}); repair or remove that file"
            return StopInterrupt(reason, "the gate").about(f"session {session_id} taken as stopped")

    def _find_lock(self, entity: str) -> HandsOffError | None:
        try:
            entry = self._registry.find(str(entity))
        except OSError as error:
            return HandsOffError(entity, f"the locks cannot be read ({error}), so it is taken as locked")
        return HandsOffError(entry.entity, entry.reason, entry.locked_until) if entry else None

    def _settle(self) -> None:
        """Wait for a full stop that is under way, or finish one whose process died."""
        if os.access(self._intent, os.F_OK):
            with self._writing():
                pass

    @contextlib.contextmanager
    def _writing(self, *, strict: bool = True) -> Iterator[None]:
        with files.locked(f"{self._folder}/stops.lock"):
            try:
                self._recover()
            except (OSError, ValueError):
                if strict:
                    raise
            yield

    def _recover(self) -> None:
        data = files.read(self._intent)
        if data is None:
            return
        try:
            intent = json.loads(data)
            ack, entry = StopAck(*intent["ack"]), HandsOffEntry(*intent["lock"])
            self._carry_out(ack, entry, intent["log"], intent["start"], intent["registry"])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{self._intent} is damaged") from error

    def _carry_out(
        self, ack: StopAck, entry: HandsOffEntry, log: str, start: int, locks: str
    ) -> HandsOffEntry:
        """Each part may be repeated. The lock comes last, being the one that cannot be taken back."""
        line, marker = files.encode(**ack._asdict()), self._stops.marker(ack.session_id)
        if not ack_log_holds(log, line, start):
            append_ack(log, line)
        if not files.exists(marker):
            files.replace(marker, line)
        entry = LockRegistry(locks).add(entry)
        files.remove(self._intent)
        return entry

    def _take_back(self, start: int, marker: str | None) -> None:
        if marker:
            files.remove(marker)
        with contextlib.suppress(OSError):  # A log that cannot be cut was not written either.
            os.truncate(self.ack_log_path, start)
        files.remove(self._intent)


def _new_ack(source: str, session_id: str, reason: str) -> StopAck:
    return StopAck(str(source), files.required(session_id, "session id"), str(reason), now())


def _absolute(path: Path) -> str:
    return os.path.abspath(os.path.expanduser(path))
