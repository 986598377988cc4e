"""How sessions come to be, and what a child takes from its caller."""

import re

from killswitch.gate.errors import now
from killswitch.gate.stops import Stops
from killswitch.session import runs
from killswitch.session.errors import SessionError
from killswitch.session.policy import OPEN, Policy, bequest, combine, dump, load
from killswitch.session.store import Db, claim, place, session_row


def policy_of(db: Db, session_id: str) -> Policy:
    """The rules in force. Rules that cannot be read are an error, never an empty policy."""
    return combine(_read(db, session_id, "inherited"), _read(db, session_id, "policy"))


def open_root(db: Db, session_id: str, policy: Policy | None, gated: bool) -> None:
    """Make the session if it is new. The target gate of a trigger stays on for good."""
    db.execute(
        "INSERT OR IGNORE INTO sessions (id, root, policy, inherited, created_at) VALUES (?, ?, ?, ?, ?)",
        (session_id, session_id, dump(OPEN), dump(OPEN), now()),
    )
    if policy:
        db.execute("UPDATE sessions SET policy = ? WHERE id = ?", (dump(policy), session_id))
    if gated:
        inherited = combine(_read(db, session_id, "inherited"), Policy(default="allow", target_gate=True))
        db.execute("UPDATE sessions SET inherited = ? WHERE id = ?", (dump(inherited), session_id))


def add_child(db: Db, stops: Stops, parent: str | None, name: str, policy: Policy) -> str:
    """The id of a new child, or of the one that this step made before it was replayed."""
    inherited = bequest(policy_of(db, parent)) if parent else OPEN
    label = re.sub(r"[^\w.]+", "-", name[:60]).strip("-") or "child"
    turn = runs.unended(db, parent)
    if turn and (adopted := claim(db, "sessions", turn, name=label)):
        return str(adopted["id"])
    child = _unused(db, f"{parent}/{label}" if parent else label)
    root = session_row(db, parent)["root"] if parent else child
    db.execute(
        "INSERT INTO sessions (id, parent, root, name, policy, inherited, created_at,"
        " in_turn, in_step, in_attempt) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (child, parent, root, label, dump(policy), dump(inherited), now(), *place(turn)),
    )
    if parent:
        stops.link(child, parent)  # Before the commit, so that no child exists beyond a stop's reach.
    return child


def _unused(db: Db, wanted: str) -> str:
    candidate = wanted
    number = db.execute(
        "SELECT count(*) FROM sessions WHERE id >= ? AND id < ?", (f"{wanted}-", f"{wanted}.")
    )
    suffix = number.fetchone()[0] + 2
    while db.execute("SELECT 1 FROM sessions WHERE id = ?", (candidate,)).fetchone():
        candidate, suffix = f"{wanted}-{suffix}", suffix + 1
    return candidate


def _read(db: Db, session_id: str, column: str) -> Policy:
    try:
        return load(session_row(db, session_id)[column])
    except ValueError as error:
        remedy = "restore sessions.db, or use a new session id"
        raise SessionError(
            f"the rules of session {session_id!r} cannot be read ({error}); {remedy}"
        ) from error
