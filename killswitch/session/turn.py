"""One turn of an agent's loop, and what happens at the boundaries between its steps."""

import json
import os
from asyncio import CancelledError
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

from killswitch.gate import StopInterrupt
from killswitch.session import questions, runs
from killswitch.session.questions import Answer, AwaitingAnswer
from killswitch.session.store import Db, Row, SessionError, SessionStore, session_row

_tree: ContextVar[tuple[int, str, str] | None] = ContextVar("killswitch_tree", default=None)
_turn: ContextVar["Turn | None"] = ContextVar("killswitch_turn", default=None)


class _StepMark:
    """Lives as long as its step is the turn's latest."""


def current_step() -> object | None:
    """Something that stands for the step in which this code runs."""
    turn = _turn.get()
    return turn and turn._mark


@dataclass(frozen=True, slots=True)
class Step:
    """What an operator has said since the last step, and answers that this step was waiting for."""

    number: int
    messages: list[str]
    answers: list[Answer]


class Interrupted(BaseException):
    """An operator has interrupted the turn in mid-step. Its `with` block catches this; a tool must not."""


class Turn:
    """Made by `Session.turn`. Enter it, then iterate over it: each `Step` starts at a boundary.

    `state` is any JSON value. Each boundary commits it, and a turn that continues starts from there.
    """

    id: int
    """The run's id, which stays the same across pauses."""
    status: str
    resumed: bool
    undelivered: list[str]
    """After the end: messages that came too late for this turn. The next one gets them."""

    def __init__(
        self,
        store: SessionStore,
        session_id: str,
        calling: AbstractContextManager[object],
        state: Any,
        recover: bool,
    ) -> None:
        self.state = state
        self._store, self._session_id, self._calling, self._recover = store, session_id, calling, recover
        self._exits = ExitStack()
        self._in_step = self._finishing = self._nested = False
        self._process = os.getpid()
        self._mark = _StepMark()

    def __enter__(self) -> Self:
        self._store.protocol.pre_tool_check(self._session_id)
        with ExitStack() as exits:
            with self._store.transaction() as db:
                if not runs.take_lock(self._store.folder, self._session_id):
                    raise SessionError(f"session {self._session_id!r} is already in a turn; let that one end")
                exits.callback(runs.release_lock, self._store.folder, self._session_id)
                row = runs.begin(db, self._session_id, self._encoded_state(), self._recover)
                tree = (self._process, self._store.folder, session_row(db, self._session_id)["root"])
            exits.enter_context(self._calling)
            # A turn inside another of its tree passes a pause up; the process's outermost one ends quietly.
            self._nested = _tree.get() == tree
            exits.callback(_tree.reset, _tree.set(tree))
            exits.callback(_turn.reset, _turn.set(self))
            self._exits = exits.pop_all()
        self.id, self.status, self.undelivered = row["id"], row["status"], []
        self.resumed = bool(row["attempt"]) or self.status not in runs.OPEN
        if self.resumed:
            self.state = json.loads(row["state"])
        return self

    def __iter__(self) -> Iterator[Step]:
        while step := self._boundary():
            yield step

    def finish(self) -> None:
        """End after this step, unless an operator's message is waiting: then take one more."""
        self._finishing = True

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if os.getpid() != self._process:
            return False  # A forked child is leaving. The turn is its parent's.
        with self._exits, self._store.transaction() as db:
            self._conclude(db, row := runs.get(db, self.id), error)
            self.status = runs.get(db, self.id)["status"]
            self.undelivered = runs.queued(db, self._session_id)
            runs.release_lock(self._store.folder, self._session_id)
        if self.status == runs.AWAITING and self._nested and error is None:
            raise AwaitingAnswer
        if _only(error, Interrupted):
            return bool(row["interrupted"])
        return _only(error, AwaitingAnswer) and not (self._nested and self.status == runs.AWAITING)

    def _conclude(self, db: Db, row: Row, error: BaseException | None) -> None:
        # A task group cancels the siblings of a child that asks. They are paused with it, not ended.
        swept_up = _is_cancellation(error) and runs.tree_waits(db, self._session_id)
        if _holds(error, StopInterrupt):
            runs.end(db, self.id, runs.STOPPED)
        elif row["status"] == runs.AWAITING or _only(error, AwaitingAnswer) or swept_up:
            # Whatever else went wrong while it unwound, the question stands and the step will be replayed.
            if row["interrupted"]:
                runs.end(db, self.id, runs.CANCELLED)
            runs.pause(db, self.id)
        elif error is not None and not _is_cancellation(error):
            runs.end(db, self.id, runs.CRASHED)
        else:
            if error is None and row["status"] == runs.RUNNING:
                runs.commit(db, self.id, self._encoded_state())
            runs.end(db, self.id, runs.CANCELLED if error or row["interrupted"] else runs.COMPLETED)

    def _boundary(self) -> Step | None:
        with self._store.transaction() as db:
            # A step that was paused is not whole, even if something swallowed the pause.
            if self._in_step and runs.get(db, self.id)["status"] == runs.RUNNING:
                runs.commit(db, self.id, self._encoded_state())
            self._in_step = False
            step = self._next(db, runs.get(db, self.id))
            self.status = runs.get(db, self.id)["status"]
        if isinstance(step, BaseException):
            raise step
        self._in_step, self._finishing, self._mark = bool(step), False, _StepMark()
        return step

    def _next(self, db: Db, row: Row) -> Step | BaseException | None:
        """What to raise is returned, so that the step just made is committed first."""
        try:
            self._store.protocol.pre_tool_check(self._session_id)
        except StopInterrupt as stop:
            runs.end(db, self.id, runs.STOPPED)
            return stop
        if row["status"] not in runs.OPEN or row["interrupted"]:
            runs.end(db, self.id, runs.CANCELLED)
            return None
        if self._finishing and row["status"] == runs.RUNNING and not runs.queued(db, self._session_id):
            runs.end(db, self.id, runs.COMPLETED)
            return None
        if row["status"] == runs.AWAITING or runs.tree_waits(db, self._session_id):
            runs.pause(db, self.id)
            return AwaitingAnswer()
        return Step(row["step"], runs.deliver(db, row), questions.answers(db, row))

    def _encoded_state(self) -> str:
        try:
            return json.dumps(self.state)
        except (TypeError, ValueError) as error:
            raise SessionError(f"turn.state must be JSON, so that the turn can continue: {error}") from error


def _holds(error: BaseException | None, kind: type[BaseException]) -> bool:
    """Children in a task group raise inside a group."""
    return isinstance(error, kind) or (isinstance(error, BaseExceptionGroup) and bool(error.subgroup(kind)))


def _only(error: BaseException | None, kind: type[BaseException]) -> bool:
    return isinstance(error, kind) or (isinstance(error, BaseExceptionGroup) and not error.split(kind)[1])


def _is_cancellation(error: BaseException | None) -> bool:
    return isinstance(error, CancelledError | KeyboardInterrupt) or _holds(error, Interrupted)
