"""`Operator`: what a person does to sessions from outside. Never hand one to a model as a tool."""

import os
from typing import Any

from killswitch.gate.errors import now
from killswitch.gate.files import required
from killswitch.session import policy, questions, runs
from killswitch.session.policy import ACTS, one_of
from killswitch.session.questions import Question
from killswitch.session.store import Db, SessionError, SessionStore, session_row, storable


class Operator:
    """Works from any process of the agent's user. `actor` is recorded with what it does."""

    def __init__(self, actor: str = "", *, gate_dir: str | os.PathLike[str] | None = None) -> None:
        self._actor = storable(actor)
        self._store = SessionStore(gate_dir)

    def steer(self, session_id: str, message: str) -> None:
        """Queue a message for the turn's next step, or for the first turn if there has been none."""
        text = _words(message, "message")
        with self._store.transaction() as db:
            self._refuse_if_ended(db, session_id, "steer", or_idle=False)
            query = "INSERT INTO messages (session, text, actor, sent_at) VALUES (?, ?, ?, ?)"
            db.execute(query, (session_id, text, self._actor, now()))

    def interrupt(self, session_id: str) -> bool:
        """End the turn at its next boundary. True if it was paused, and so has ended already."""
        with self._store.transaction() as db:
            self._refuse_if_ended(db, session_id, "interrupt", or_idle=True)
            turn = runs.latest(db, session_id)
            assert turn
            db.execute("UPDATE turns SET interrupted = 1 WHERE id = ?", (turn["id"],))
            if runs.is_locked(self._store.folder, session_id):
                return False
            runs.end(db, turn["id"], runs.CANCELLED)
        return True

    def questions(self, session_id: str | None = None) -> list[Question]:
        """The open questions, oldest first: all, or those of one session and its descendants."""
        with self._store.transaction() as db:
            return questions.unanswered(db, session_id)

    def answer(
        self, question_id: str, text: str, *, session_id: str | None = None, run: int | None = None
    ) -> Question:
        """Answer once. With `session_id` or `run`, a question that is another's is refused."""
        words = _words(text, "answer")
        with self._store.transaction() as db:
            row = questions.find(db, question_id)
            if not questions.belongs(db, row, session_id, run):
                owner = f"run {row['in_turn']} of session {row['session']!r}"
                raise SessionError(f"question {question_id} belongs to another run: {owner}")
            questions.answer(db, question_id, words, "human", self._actor)
        return questions.as_question(row)

    def approve(self, session_id: str, target: str, act: str = "net") -> str:
        """Consent to one target for this one session, and return it normalised. A deny still wins."""
        one_of(act, ACTS, "an act")
        try:
            real = policy.normalise(act, required(target, "target"))
        except ValueError as error:
            raise SessionError(f"{target!r} cannot be approved: {error}") from error
        with self._store.transaction() as db:
            session_row(db, session_id)
            values = (session_id, act, storable(real), self._actor, now())
            db.execute("INSERT OR IGNORE INTO approvals VALUES (?, ?, ?, ?, ?)", values)
        return real

    def refusals(self, session_id: str, limit: int = 100) -> list[dict[str, Any]]:
        """The session's last refusals, oldest first: `act`, `target`, `rule`, `layer`, `refused_at`."""
        with self._store.transaction() as db:
            session_row(db, session_id)
            query = "SELECT act, target, rule, layer, refused_at FROM refusals WHERE session = ?"
            rows = db.execute(query + " ORDER BY id DESC LIMIT ?", (session_id, max(limit, 0)))
            return [dict(row) for row in rows][::-1]

    def sessions(self) -> list[dict[str, Any]]:
        """Every session: `session_id`, `parent`, `status`, `run` and its `queued` messages."""
        with self._store.transaction() as db:
            rows = db.execute("SELECT id, parent FROM sessions ORDER BY id").fetchall()
            return [self._describe(db, row["id"], row["parent"]) for row in rows]

    def _describe(self, db: Db, session_id: str, parent: str | None) -> dict[str, Any]:
        turn = runs.latest(db, session_id)
        return {
            "session_id": session_id,
            "parent": parent,
            "status": runs.status(db, self._store.folder, session_id),
            "run": turn["id"] if turn else None,
            "queued": len(runs.queued(db, session_id)),
        }

    def _refuse_if_ended(self, db: Db, session_id: str, verb: str, *, or_idle: bool) -> None:
        session_row(db, session_id)
        status = runs.status(db, self._store.folder, session_id)
        if status == "idle" and or_idle:
            raise SessionError(f"session {session_id!r} has no turn to {verb}")
        if status not in ("idle", "answered", *runs.OPEN):
            raise SessionError(f"cannot {verb} session {session_id!r}: its turn has ended ({status})")


def _words(text: str, what: str) -> str:
    if not text.strip():
        raise SessionError(f"the {what} is blank; say it in words")
    return storable(text)
