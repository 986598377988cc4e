"""Agents' open questions, from this machine and from every server that runs an agent."""

import asyncio
from typing import TYPE_CHECKING, Any

from killswitch.agents import operate
from killswitch.model import Role
from killswitch.report.lines import Finding, Tone, folded
from killswitch.serve.web.views import shown
from killswitch.text import printable

if TYPE_CHECKING:
    from killswitch.switch import KillSwitch

_MOST_QUESTIONS = 100


async def read(switch: "KillSwitch") -> dict[str, Any]:
    """The oldest questions, and a line for each place that could not be asked."""
    inventory = switch.inventory
    agents = (daemon for daemon in inventory.daemons.values() if daemon.role is Role.AGENT)
    servers = dict.fromkeys(
        name for agent in agents for name in agent.servers if not inventory.servers[name].retired
    )
    results = await asyncio.gather(*(_ask(switch, server) for server in (None, *servers)))
    # This machine may be one of the servers too, and then gives its questions twice.
    found = {
        (one["id"], one["asked_at"]): _plain(one, result["server"])
        for result in results
        for one in result.get("questions", ())
    }
    failed = (result for result in results if not result["success"])
    return {
        "open": sorted(found.values(), key=lambda question: question["asked_at"])[:_MOST_QUESTIONS],
        "lines": shown(
            folded(Finding("NOT ASKED", Tone.WARN, one["server"], "", one["error"]) for one in failed)
        ),
    }


async def answer(
    switch: "KillSwitch", server: str | None, question_id: Any, text: str, actor: str
) -> str | None:
    """Answer as `actor`. Returns why not. Its gate folder is found here, never taken from a browser."""
    listed = await _ask(switch, server)
    question = next((one for one in listed.get("questions", ()) if one["id"] == question_id), None)
    if question is None:
        return listed["error"] or "That question is not open; somebody may have answered it"
    result = await operate(
        "answer",
        {"question_id": question_id, "text": text, "run": question["run"]},
        actor=actor,
        journal=switch.journal,
        inventory=switch.inventory,
        server=server,
        user=question["user"] if server else None,
    )
    return None if result["success"] else str(result["error"])


async def _ask(switch: "KillSwitch", server: str | None) -> dict[str, Any]:
    return await operate("questions", actor="serve", journal=None, inventory=switch.inventory, server=server)


def _plain(question: dict[str, Any], server: str | None) -> dict[str, Any]:
    """A model wrote these, so nothing in them may reorder or hide what the operator reads."""
    texts = {
        key: printable(" ".join(str(question[key]).split())) for key in ("session_id", "question", "context")
    }
    choices = [printable(choice, 200) for choice in question["choices"][:20]]
    return {
        "id": question["id"],
        "server": server,
        "asked_at": question["asked_at"],
        "choices": choices,
        **texts,
    }
