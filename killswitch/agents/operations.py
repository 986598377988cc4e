"""One operator's request, from choosing the gate folder to the audit log."""

import asyncio
import contextlib
import difflib
import json
import os
import pwd
from collections.abc import AsyncIterator
from importlib import resources
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from killswitch.gate import files
from killswitch.model import UsageError
from killswitch.text import printable
from killswitch.threads import in_thread

if TYPE_CHECKING:
    from killswitch.inventory import Inventory, Server
    from killswitch.journal import Journal
    from killswitch.remote import Fleet, Outcome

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
    "refusals": {"act": str, "target": str, "rule": str, "layer": str | None, "refused_at": str},
}
_LISTS = tuple(_ROWS)
_TOP = {"error": str | None, "message": str | None, "changed": bool | None, "known": bool | None}

PATIENCE = 45

_READS = {"list": "sessions", "questions": "questions", "locks": "locks", "refusals": "refusals"}
_TO_ALL = ("list", "questions", "locks", "lock", "unlock")


def parse_reply(text: str) -> Reply:
    """The reply in a server's last line of output, or an error that says what came instead."""
    try:
        return _checked(json.loads(text))
    except (ValueError, RecursionError):
        pass
    if "No module named" in text or "not found" in text:
        remedy = "let the agent make one check, or install killswitch-orchestrator for that user's python3"
        return _checked(
            {"version": 1, "error": f"killswitch is not installed ({printable(text, 200)}); {remedy}"}
        )
    return _checked({"version": 1, "error": f"no usable reply: {printable(text, 300) or 'none in time'}"})


def _checked(reply: Any) -> Reply:
    """Only the known fields, each of its type. Raises ValueError otherwise."""
    fields = _fields(reply, _TOP)
    if reply.get("version") != 1 or not any(reply.get(name) is not None for name in (*_TOP, *_LISTS)):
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


class _GateUnreachable(Exception):
    """No gate folder could be asked. The text gives the cause and the remedy."""


class _GateFolder(NamedTuple):
    """One user's gate folder."""

    user: str
    gate_dir: str


class _LocalGates:
    """This user's gate folder on this machine."""

    async def find(self, user: str | None, gate_dir: str | None) -> list[_GateFolder]:
        """The one folder. Files written into another user's would lock its agents out."""
        folder = os.path.abspath(os.path.expanduser(gate_dir or files.gate_dir()))
        if os.path.exists(folder) and (owner := os.stat(folder).st_uid) != os.geteuid():
            name = _user_name(owner)
            raise _GateUnreachable(
                f"{folder} belongs to {name}; run `sudo -H -u {name} killswitch agent ...`"
            )
        return [_GateFolder(_user_name(os.geteuid()), folder)]

    async def ask(self, desk: _GateFolder, request: dict[str, Any]) -> Reply:
        """The folder's reply."""
        from killswitch.session.desk import handle

        return _checked(await in_thread(lambda: handle(request, desk.gate_dir)))


class _ServerGates:
    """Under root or sudo, every user's gate folder; otherwise the login user's."""

    def __init__(self, fleet: "Fleet", server: "Server") -> None:
        self._fleet, self._server = fleet, server

    async def find(self, user: str | None, gate_dir: str | None) -> list[_GateFolder]:
        """The folders that the two choices leave."""
        outcome = await self._run("ks_find_desks", user or "", gate_dir or "")
        for event in outcome.events:
            if event.name == "trouble":
                raise _GateUnreachable(" ".join(event.fields))
        if outcome.error:
            raise _GateUnreachable(outcome.error)
        found = (_GateFolder(*event.fields) for event in outcome.events if event.name == "desk")
        return list({desk.gate_dir: desk for desk in found}.values())

    async def ask(self, desk: _GateFolder, request: dict[str, Any]) -> Reply:
        """The folder's reply. The request travels on stdin, so its words are on no command line."""
        outcome = await self._run("ks_ask_desk", *desk, self._server.dir, json.dumps(request))
        if outcome.error:
            return _checked({"version": 1, "error": f"unknown whether it was done: {outcome.error}"})
        # After a cut connection the job ran again, and only its last run's pieces count.
        pieces = takewhile(lambda event: event.name == "reply", reversed(outcome.events))
        return parse_reply("".join("".join(event.fields) for event in reversed(list(pieces))))

    async def _run(self, function: str, *arguments: str) -> "Outcome":
        from killswitch.remote import Job, quote

        library = resources.files(__package__).joinpath("desks.sh").read_text()
        body = f"{library}\nks_limit={PATIENCE}\n{function} {' '.join(map(quote, arguments))}"
        return await self._fleet.run(self._server, Job(body, needs=("lib/users.sh",), timeout=PATIENCE + 15))


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


Place = _LocalGates | _ServerGates


async def operate(
    operation: str,
    arguments: dict[str, Any] | None = None,
    *,
    actor: str,
    journal: "Journal | None",
    inventory: "Inventory | None" = None,
    server: str | None = None,
    user: str | None = None,
    gate_dir: str | None = None,
    fleet: "Fleet | None" = None,
) -> dict[str, Any]:
    """Do it on this machine, or on `server`, and return what `--json` prints.

    Only nonsense raises (`UsageError`). `journal` may be None for a read that is polled.
    """
    request = {"version": 1, "operation": operation, "arguments": arguments or {}, "actor": actor}
    if operation not in _READS:
        request["id"] = os.urandom(12).hex()
    if user and server is None:
        raise UsageError(
            f"--user needs --server; on this machine, run `sudo -H -u {user} killswitch agent ...`"
        )
    try:
        async with _reach(inventory, server, fleet) as place:
            result = _merge(operation, *await _put(place, await place.find(user, gate_dir), request))
    except _GateUnreachable as trouble:
        result = {**_merge(operation, {}, []), "success": False, "error": str(trouble)}
    result = {"operation": operation, "server": server, **result}
    if journal:
        outcome = {name: result[name] for name in ("server", "success", "error", "message", "folders")}
        journal.audit("agent", operation=operation, arguments=request["arguments"], actor=actor, **outcome)
        result["warnings"] += journal.take_warnings()
        result["log_path"] = journal.log_path
    return result


@contextlib.asynccontextmanager
async def _reach(
    inventory: "Inventory | None", name: str | None, fleet: "Fleet | None"
) -> AsyncIterator[Place]:
    if name is None:
        yield _LocalGates()
        return
    servers = inventory.servers if inventory else {}
    if inventory is None or name not in servers:
        near = difflib.get_close_matches(name, servers, 1)
        raise UsageError(
            f"the inventory has no server {name!r}" + (f"; did you mean {near[0]}?" if near else "")
        )
    from killswitch.remote import Fleet

    reach = fleet or Fleet(inventory, 1)
    try:
        async with reach.keep(servers[name]):
            yield _ServerGates(reach, servers[name])
    finally:
        if fleet is None:
            reach.close()


async def _put(
    place: Place, desks: list[_GateFolder], request: dict[str, Any]
) -> tuple[dict[_GateFolder, Reply], list[str]]:
    """The replies of the folders that the request is meant for, and warnings."""
    warnings = []
    if not desks:
        remedy = "give --user or --gate-dir; without sudo only the login user's is seen"
        if request["operation"] not in ("list", "questions", "locks"):
            raise _GateUnreachable(f"found no gate folder; {remedy}")
        warnings.append(f"found no gate folder; {remedy}")
    if len(desks) > 1 and request["operation"] not in _TO_ALL:
        desks, warnings = await _narrow(place, desks, request)
    return await _ask_each(place, desks, request), warnings


async def _narrow(
    place: Place, desks: list[_GateFolder], request: dict[str, Any]
) -> tuple[list[_GateFolder], list[str]]:
    """Several users run agents here, so find whose session or question this is."""
    key = "question_id" if request["operation"] == "answer" else "session_id"
    name = request["arguments"].get(key)
    probe = {"version": 1, "operation": "knows", "arguments": {key: name}, "actor": request["actor"]}
    replies = await _ask_each(place, desks, probe)
    knowing = [desk for desk, reply in replies.items() if reply["known"]]
    if len(knowing) > 1:
        raise _GateUnreachable(
            f"{name!r} is known to {', '.join(desk.user for desk in knowing)}; choose with --user"
        )
    if not knowing:
        return desks, []  # Each then gives its own reason, and an unknown session's stop is still recorded.
    return knowing, [f"{desk.user} was not asked: {r['error']}" for desk, r in replies.items() if r["error"]]


async def _ask_each(
    place: Place, desks: list[_GateFolder], request: dict[str, Any]
) -> dict[_GateFolder, Reply]:
    replies = await asyncio.gather(*(place.ask(desk, request) for desk in desks))
    return dict(zip(desks, replies, strict=True))


def _merge(operation: str, replies: dict[_GateFolder, Reply], warnings: list[str]) -> dict[str, Any]:
    def said(field: str) -> str | None:
        texts = {desk: reply[field] for desk, reply in replies.items() if reply[field]}
        named = (f"{desk.user}: {text}" if len(replies) > 1 else text for desk, text in texts.items())
        return "; ".join(named) or None

    result: dict[str, Any] = {
        "success": not said("error"),
        "error": said("error"),
        "message": said("message"),
    }
    if operation in ("clear", "unlock"):
        result["changed"] = any(reply["changed"] for reply in replies.values())
    for name in _LISTS:
        if _READS.get(operation) == name or any(name in reply for reply in replies.values()):
            result[name] = [
                {**row, **desk._asdict()} for desk, r in replies.items() for row in r.get(name, ())
            ]
    result["folders"] = [desk._asdict() for desk in replies]
    result["warnings"] = list(dict.fromkeys(warnings + [w for r in replies.values() for w in r["warnings"]]))
    return result
