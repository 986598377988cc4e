"""Questions and their answers. An answer is text for the model, and changes nothing else."""

import json
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from killswitch.gate.errors import now
from killswitch.session import runs
from killswitch.session.store import Db, Row, SessionError, ancestors, claim, place, session_row, storable


@dataclass(frozen=True, slots=True)
class Question:
    """`run` is the id of the turn that asked."""

    id: str
    session_id: str
    run: int
    question: str
    context: str
    choices: tuple[str, ...]
    asked_at: str


@dataclass(frozen=True, slots=True)
class Answer:
    """What to show the model. `answered_by` is `responder` or `human`, or None if nothing was asked."""

    text: str
    answered_by: str | None = None
    question: str = ""

    def __str__(self) -> str:
        return self.text


class AwaitingAnswer(BaseException):
    """A person must answer first. The root's turn catches this; tool error handling must not."""

    def __init__(self, question: Question | None = None) -> None:
        super().__init__(question)
        self.question = question

    def __str__(self) -> str:
        return "paused until a person answers; see `killswitch agent questions`"


Responder = Callable[[Question], str | Awaitable[str | None] | None]
"""Answers in the process, or declines with None."""

BLANK = Answer("Nothing was asked, because the question was blank. Ask again, with the question in words.")


def draft(turn: Row, question: str, context: str, choices: tuple[str, ...]) -> Question:
    """A question that is not stored yet."""
    texts = storable(question.strip()), storable(context), tuple(map(storable, choices))
    return Question("q-" + os.urandom(5).hex(), turn["session"], turn["id"], *texts, now())


def asked_before(db: Db, turn: Row, asking: Question) -> Row | None:
    """The same question from an earlier attempt at this step. A yes must not pass to another question."""
    words = {"question": asking.question, "context": asking.context, "choices": json.dumps(asking.choices)}
    row = claim(db, "questions", turn, **words)
    return row if row and row["status"] != "withdrawn" else None


def add(db: Db, turn: Row, asking: Question) -> None:
    """Store it as open."""
    root = session_row(db, asking.session_id)["root"]
    words = (asking.question, asking.context, json.dumps(asking.choices))
    db.execute(
        "INSERT INTO questions (id, session, root, question, context, choices, asked_at, status,"
        " in_turn, in_step, in_attempt) VALUES (?, ?, ?, ?, ?, ?, ?, 'open', ?, ?, ?)",
        (asking.id, asking.session_id, root, *words, asking.asked_at, *place(turn)),
    )


def answer(db: Db, question_id: str, text: str, by: str, actor: str = "") -> None:
    """Answer it, if it is still open."""
    row = find(db, question_id)
    if row["status"] == "withdrawn":
        raise SessionError(f"question {question_id} was withdrawn when its turn ended")
    if row["status"] != "open":
        who = row["actor"] or f"a {row['answered_by']}"
        raise SessionError(f"question {question_id} was already answered by {who} at {row['answered_at']}")
    db.execute(
        "UPDATE questions SET status = 'answered', answer = ?, answered_by = ?, actor = ?, answered_at = ?"
        " WHERE id = ?",
        (storable(text), by, storable(actor), now(), question_id),
    )


def find(db: Db, question_id: str) -> Row:
    """The question, which must exist."""
    row: Row | None = db.execute("SELECT * FROM questions WHERE id = ?", (storable(question_id),)).fetchone()
    if row is None:
        raise SessionError(f"there is no question {question_id!r} here; see `killswitch agent questions`")
    return row


def belongs(db: Db, row: Row, session_id: str | None, run: int | None) -> bool:
    """Whether the question was asked by, or beneath, this session and this run."""
    sessions, turns = [row["session"], *ancestors(db, row["session"])], [row["in_turn"]]
    while caller := runs.get(db, turns[-1])["in_turn"]:
        turns.append(caller)
    return session_id in (None, *sessions) and run in (None, *turns)


def unanswered(db: Db, session_id: str | None) -> list[Question]:
    """The open questions, oldest first: all of them, or those of one session and its descendants."""
    rows = db.execute("SELECT * FROM questions WHERE status = 'open' ORDER BY rowid").fetchall()
    return [as_question(row) for row in rows if belongs(db, row, session_id, None)]


def answers(db: Db, turn: Row) -> list[Answer]:
    """The answers to what earlier attempts at the turn's present step asked."""
    query = "SELECT * FROM questions WHERE in_turn = ? AND in_step = ? AND status = 'answered' ORDER BY rowid"
    return [as_answer(row) for row in db.execute(query, (turn["id"], turn["step"]))]


def as_question(row: Row) -> Question:
    """The stored question."""
    words = row["question"], row["context"], tuple(json.loads(row["choices"]))
    return Question(row["id"], row["session"], row["in_turn"], *words, row["asked_at"])


def as_answer(row: Row) -> Answer:
    """The stored answer."""
    return Answer(row["answer"], row["answered_by"], row["question"])
