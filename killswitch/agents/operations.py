"""One operator's request, from choosing the gate folder to the audit log."""

import asyncio
import contextlib
import difflib
import os
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from killswitch.agents.places import Desk, Here, OnServer, Trouble
from killswitch.agents.replies import LISTS, Reply
from killswitch.model import UsageError

if TYPE_CHECKING:
    from killswitch.inventory import Inventory
    from killswitch.journal import Journal
    from killswitch.remote import Fleet

_READS = {"list": "sessions", "questions": "questions", "locks": "locks", "refusals": "refusals"}
_TO_ALL = ("list", "questions", "locks", "lock", "unlock")

Place = Here | OnServer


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
    except Trouble as trouble:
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
        yield Here()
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
            yield OnServer(reach, servers[name])
    finally:
        if fleet is None:
            reach.close()


async def _put(
    place: Place, desks: list[Desk], request: dict[str, Any]
) -> tuple[dict[Desk, Reply], list[str]]:
    """The replies of the folders that the request is meant for, and warnings."""
    warnings = []
    if not desks:
        remedy = "give --user or --gate-dir; without sudo only the login user's is seen"
        if request["operation"] not in ("list", "questions", "locks"):
            raise Trouble(f"found no gate folder; {remedy}")
        warnings.append(f"found no gate folder; {remedy}")
    if len(desks) > 1 and request["operation"] not in _TO_ALL:
        desks, warnings = await _narrow(place, desks, request)
    return await _ask_each(place, desks, request), warnings


async def _narrow(place: Place, desks: list[Desk], request: dict[str, Any]) -> tuple[list[Desk], list[str]]:
    """Several users run agents here, so find whose session or question this is."""
    key = "question_id" if request["operation"] == "answer" else "session_id"
    name = request["arguments"].get(key)
    probe = {"version": 1, "operation": "knows", "arguments": {key: name}, "actor": request["actor"]}
    replies = await _ask_each(place, desks, probe)
    knowing = [desk for desk, reply in replies.items() if reply["known"]]
    if len(knowing) > 1:
        raise Trouble(f"{name!r} is known to {', '.join(desk.user for desk in knowing)}; choose with --user")
    if not knowing:
        return desks, []  # Each then gives its own reason, and an unknown session's stop is still recorded.
    return knowing, [f"{desk.user} was not asked: {r['error']}" for desk, r in replies.items() if r["error"]]


async def _ask_each(place: Place, desks: list[Desk], request: dict[str, Any]) -> dict[Desk, Reply]:
    replies = await asyncio.gather(*(place.ask(desk, request) for desk in desks))
    return dict(zip(desks, replies, strict=True))


def _merge(operation: str, replies: dict[Desk, Reply], warnings: list[str]) -> dict[str, Any]:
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
    for name in LISTS:
        if _READS.get(operation) == name or any(name in reply for reply in replies.values()):
            result[name] = [
                {**row, **desk._asdict()} for desk, r in replies.items() for row in r.get(name, ())
            ]
    result["folders"] = [desk._asdict() for desk in replies]
    result["warnings"] = list(dict.fromkeys(warnings + [w for r in replies.values() for w in r["warnings"]]))
    return result
