"""What a gate folder answers. It comes from a server, so only known fields of the right types pass."""

import json
from typing import Any

from killswitch.text import printable

Reply = dict[str, Any]

_ROWS: dict[str, dict[str, Any]] = {
    "sessions": {
        "session_id": str,
        "parent": str | None,
        "status": str | None,
        "run": int | None,
        "queued": int | None,
        "last_seen": str | None,
        "stopped": bool,
        "stop": str | None,
    },
    "questions": {
        "id": str,
        "session_id": str,
        "run": int,
        "question": str,
        "context": str,
        "choices": list,
        "asked_at": str,
    },
    "locks": {"entity": str, "reason": str, "locked_at": int | float, "locked_until": int | float},
    "refusals": {
        "act": str,
        "target": str,
        "rule": str,
        "layer": str | None,
        "refused_at": str,
        "run": int | None,
    },
    "turns": {"run": int, "status": str, "started_at": str, "ended_at": str | None, "steps": int},
    "answers": {
        **dict.fromkeys(
            ("id", "session_id", "question", "answer", "answered_by", "actor", "answered_at"), str
        ),
        "run": int,
    },
}
LISTS = tuple(_ROWS)
_TOP = {"error": str | None, "message": str | None, "changed": bool | None, "known": bool | None}


def parse_reply(text: str) -> Reply:
    """The reply in a server's last line of output, or an error that says what came instead."""
    try:
        return checked(json.loads(text))
    except (ValueError, RecursionError):
        pass
    if "No module named" in text or "not found" in text:
        remedy = "let the agent make one check, or install killswitch-orchestrator for that user's python3"
        return checked(
            {"version": 1, "error": f"killswitch is not installed ({printable(text, 200)}); {remedy}"}
        )
    return checked({"version": 1, "error": f"no usable reply: {printable(text, 300) or 'none in time'}"})


def checked(reply: Any) -> Reply:
    """Only the known fields, each of its type. Raises ValueError otherwise."""
    fields = _fields(reply, _TOP)
    if reply.get("version") != 1 or not any(reply.get(name) is not None for name in (*_TOP, *LISTS)):
        raise ValueError("not a reply")
    fields["warnings"] = [str(warning) for warning in _list(reply.get("warnings", []))]
    for name, shape in _ROWS.items():
        if name in reply:
            fields[name] = [_fields(row, shape) for row in _list(reply[name])]
    return fields


def _fields(row: Any, shape: dict[str, Any]) -> Reply:
    if not isinstance(row, dict) or not all(isinstance(row.get(name), kind) for name, kind in shape.items()):
        raise ValueError("not a reply")
    if not all(abs(row[name]) < 1e11 for name in shape if name.startswith("locked_")):
        raise ValueError("not a time")
    return {
        name: list(map(str, row[name])) if kind is list else row.get(name) for name, kind in shape.items()
    }


def _list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError("not a list")
    return value
