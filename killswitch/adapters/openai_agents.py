"""OpenAI Agents SDK: `Runner.run(agent, prompt, hooks=GateHooks("scribe"))`."""

import json
from collections.abc import AsyncIterator
from typing import Any

from agents import Agent, RunContextWrapper, RunHooks, RunResultStreaming, StreamEvent, Tool

from killswitch.adapters.checkpoint import Checkpoint, Entity
from killswitch.gate import StopInterrupt
from killswitch.session import Session


class GateHooks(RunHooks[Any]):
    """Hooks rather than guardrails, which miss shell tools and hand-offs."""

    def __init__(self, session: Session | str | None = None, *, entity: Entity | None = None) -> None:
        self._checkpoint = Checkpoint(session, entity)

    async def on_tool_start(self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool) -> None:
        self._checkpoint.check(tool.name, _arguments(context))

    async def on_llm_start(self, *arguments: Any, **named: Any) -> None:
        # Hosted tools run inside the model's call, so this is the only place to stop them.
        self._checkpoint.check_stop()
        items = arguments[3] if arguments[3:] else named.get("input_items")
        if items is not None:
            items.extend({"role": "user", "content": text} for text in self._checkpoint.said_in_step())

    async def stream_events(self, run: RunResultStreaming) -> AsyncIterator[StreamEvent]:
        """In place of `run.stream_events()`, since the SDK has no hook between chunks."""
        try:
            async for event in run.stream_events():
                self._checkpoint.check_stop()
                yield event
        except StopInterrupt:
            run.cancel()
            raise


def _arguments(context: RunContextWrapper[Any]) -> dict[str, Any]:
    try:
        arguments = json.loads(getattr(context, "tool_arguments", ""))
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}
