"""A turn's life in the database. A run is a turn, from its start through any pauses to its end."""

import os

from killswitch.gate import files
from killswitch.gate.errors import now
from killswitch.session.store import Db, Row, ancestors, claim, place, session_row

RUNNING, AWAITING = "running", "awaiting_answer"
COMPLETED, CANCELLED, STOPPED, CRASHED = "completed", "cancelled", "stopped", "crashed"
OPEN = (RUNNING, AWAITING)

_held: dict[tuple[str, str], int] = {}


def get(db: Db, turn_id: int) -> Row:
    """The turn as it is now."""
    row: Row = db.execute("SELECT * FROM turns WHERE id = ?", (turn_id,)).fetchone()
    return row


def latest(db: Db, session_id: str | None) -> Row | None:
    """The session's last turn."""
    query = "SELECT * FROM turns WHERE session = ? ORDER BY id DESC"
    row: Row | None = db.execute(query, (session_id,)).fetchone()
    return row


def unended(db: Db, session_id: str | None) -> Row | None:
    """The session's turn that is running or paused."""
    turn = latest(db, session_id)
    return turn if turn and turn["status"] in OPEN else None


def status(db: Db, folder: str, session_id: str) -> str:
    """The last turn's status, `idle` before the first, and `answered` for a pause that can end."""
    turn = latest(db, session_id)
    if turn is None:
        return "idle"
    if turn["status"] == RUNNING and not is_locked(folder, session_id):
        return CRASHED
    if turn["status"] == AWAITING and not tree_waits(db, session_id):
        return "answered"
    return str(turn["status"])


def tree_waits(db: Db, session_id: str) -> bool:
    """Whether any session under the same root has an open question."""
    query = "SELECT 1 FROM questions WHERE status = 'open' AND root = ?"
    return bool(db.execute(query, (session_row(db, session_id)["root"],)).fetchone())


def begin(db: Db, session_id: str, state: str, recover: bool) -> Row:
    """Continue the turn that is due, or start one. The caller holds the session's presence."""
    last = latest(db, session_id)
    if last and last["status"] == RUNNING:
        _close(db, last["id"], CRASHED)
        last = get(db, last["id"])
    caller = unended(db, session_row(db, session_id)["parent"])
    if caller and (replayed := claim(db, "turns", caller, session=session_id)):
        return replayed if replayed["status"] in (COMPLETED, CANCELLED) else _continue(db, replayed)
    if last and (last["status"] == AWAITING or (recover and last["status"] in (CRASHED, STOPPED))):
        _attach(db, last["id"], caller)
        return _continue(db, last)
    query = "INSERT INTO turns (session, status, state, started_at) VALUES (?, ?, ?, ?)"
    turn_id = db.execute(query, (session_id, RUNNING, state, now())).lastrowid
    assert turn_id
    _attach(db, turn_id, caller)
    queued = db.execute("DELETE FROM interrupts WHERE session = ?", (session_id,)).rowcount
    above = (unended(db, ancestor) for ancestor in ancestors(db, session_id))
    if queued or any(turn and turn["interrupted"] for turn in above):
        db.execute("UPDATE turns SET interrupted = 1 WHERE id = ?", (turn_id,))
    return get(db, turn_id)


def interrupt(db: Db, folder: str, session_id: str) -> bool:
    """Interrupt the session's open turn and those of its descendants. True if its own was paused."""
    for child in db.execute("SELECT id FROM sessions WHERE parent = ?", (session_id,)).fetchall():
        interrupt(db, folder, child["id"])
    if not (turn := unended(db, session_id)):
        return False
    db.execute("UPDATE turns SET interrupted = 1 WHERE id = ?", (turn["id"],))
    if paused := turn["status"] == AWAITING and not is_locked(folder, session_id):
        end(db, turn["id"], CANCELLED)
    return bool(paused)


def commit(db: Db, turn_id: int, state: str) -> None:
    """The step under way is whole, and will not be replayed."""
    db.execute("UPDATE turns SET step = step + 1, state = ? WHERE id = ?", (state, turn_id))


def pause(db: Db, turn_id: int) -> None:
    """Pause the turn, and each ancestor that is still in the step that started it."""
    turn = get(db, turn_id)
    if turn["status"] not in OPEN:
        return
    db.execute("UPDATE turns SET status = ? WHERE id = ?", (AWAITING, turn_id))
    if turn["in_turn"] and get(db, turn["in_turn"])["step"] == turn["in_step"]:
        pause(db, turn["in_turn"])


def end(db: Db, turn_id: int, outcome: str) -> None:
    """End the turn, unless it has ended. Its questions go too, and its children's: nobody waits for them."""
    if get(db, turn_id)["status"] not in OPEN:
        return
    _close(db, turn_id, outcome)
    db.execute("UPDATE questions SET status = 'withdrawn' WHERE in_turn = ? AND status = 'open'", (turn_id,))
    if outcome != COMPLETED:
        query = "SELECT id FROM turns WHERE in_turn = ? AND status = ?"
        for child in db.execute(query, (turn_id, AWAITING)).fetchall():
            end(db, child["id"], CANCELLED)


def deliver(db: Db, turn: Row) -> list[str]:
    """The step's messages. A replayed step gets its own again, since what it did with them was not kept."""
    query = "UPDATE messages SET turn = ?, step = ? WHERE session = ? AND turn IS NULL"
    where = (turn["id"], turn["step"], turn["session"])
    db.execute(query, where)
    query = "SELECT text FROM messages WHERE turn = ? AND step = ? AND session = ? ORDER BY id"
    return [row["text"] for row in db.execute(query, where)]


def queued(db: Db, session_id: str) -> list[str]:
    """The messages that no step has had yet."""
    query = "SELECT text FROM messages WHERE session = ? AND turn IS NULL ORDER BY id"
    return [row["text"] for row in db.execute(query, (session_id,))]


def _close(db: Db, turn_id: int, outcome: str) -> None:
    db.execute("UPDATE turns SET status = ?, ended_at = ? WHERE id = ?", (outcome, now(), turn_id))


def _attach(db: Db, turn_id: int, caller: Row | None) -> None:
    query = "UPDATE turns SET in_turn = ?, in_step = ?, in_attempt = ? WHERE id = ?"
    db.execute(query, (*place(caller), turn_id))


def _continue(db: Db, turn: Row) -> Row:
    query = "UPDATE turns SET status = ?, attempt = attempt + 1, ended_at = NULL WHERE id = ?"
    db.execute(query, (RUNNING, turn["id"]))
    if tree_waits(db, turn["session"]):
        pause(db, turn["id"])
    return get(db, turn["id"])


def _lock_path(folder: str, session_id: str) -> str:
    return f"{folder}/running/{files.file_name(session_id)}"


def take_lock(folder: str, session_id: str) -> bool:
    """False if another turn of the session is running."""
    path = _lock_path(folder, session_id)
    files.make_folder(os.path.dirname(path))
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
    if not files.try_lock(descriptor):
        os.close(descriptor)
        return False
    _held[folder, session_id] = descriptor
    return True


def release_lock(folder: str, session_id: str) -> None:
    """Let the session take another turn."""
    if (folder, session_id) in _held:
        try:
            files.remove(_lock_path(folder, session_id))
        finally:
            os.close(_held.pop((folder, session_id)))


def in_this_process() -> list[tuple[str, str]]:
    """The gate folder and the id of each session that is in a turn here."""
    return list(_held)


def is_locked(folder: str, session_id: str) -> bool:
    """Whether some process is in a turn of the session."""
    try:
        descriptor = os.open(_lock_path(folder, session_id), os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        return not files.try_lock(descriptor)
    finally:
        os.close(descriptor)


def _after_fork() -> None:
    """A worker that outlives its parent must not keep the parent's turn looking alive."""
    while _held:
        os.close(_held.popitem()[1])


os.register_at_fork(after_in_child=_after_fork)
