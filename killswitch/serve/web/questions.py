"""Agents' open questions, and an operator's answer."""

import asyncio
from typing import Any

from killswitch.agents import operate
from killswitch.model import Role
from killswitch.report.lines import Finding, Tone, by_cause
from killswitch.serve.web.wording import shown
from killswitch.switch import KillSwitch
from killswitch.text import printable

_MOST_QUESTIONS = 100
_LONGEST = 100_000
"""A longer question is not offered for an answer, since the page would have to cut it."""


async def read_questions(switch: KillSwitch) -> dict[str, Any]:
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
            by_cause(Finding("NOT ASKED", Tone.WARN, one["server"], "", one["error"]) for one in failed)
        ),
    }


async def answer_question(
    switch: KillSwitch, server: str | None, question_id: Any, text: str, actor: str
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
        gate_dir=question["gate_dir"] if server else None,
    )
    return None if result["success"] else str(result["error"])


async def _ask(switch: KillSwitch, server: str | None) -> dict[str, Any]:
    return await operate("questions", actor="serve", journal=None, inventory=switch.inventory, server=server)


def _plain(question: dict[str, Any], server: str | None) -> dict[str, Any]:
    """A model wrote these, so nothing in them may reorder or hide what the operator reads."""
    texts = {
        key: "\n".join(
            printable(line, _LONGEST) for line in question[key][:_LONGEST].replace("\r\n", "\n").split("\n")
        )
        for key in ("session_id", "question", "context")
    }
    choices = [printable(choice) for choice in question["choices"][:20]]
    return {
        "id": question["id"],
        "server": server,
        "asked_at": question["asked_at"],
        "choices": choices,
        "whole": all(len(question[key]) <= _LONGEST for key in texts),
        **texts,
    }
