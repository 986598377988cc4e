"""LangGraph: `gated_tool_node(tools, "scribe")` in place of `ToolNode(tools)`."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.prebuilt.tool_node import ToolCallRequest, ToolNode
from langgraph.types import Command

from killswitch.adapters.checkpoint import REFUSALS, Checkpoint, Entity
from killswitch.session import Session

ToolResult = ToolMessage | Command[Any]


def gated_tool_node(
    tools: Sequence[Any],
    session: Session | str | None = None,
    *,
    entity: Entity | None = None,
    **options: Any,
) -> ToolNode:
    """A `ToolNode` that asks the gate. `handle_tool_errors` cannot absorb a stop."""
    gate = ToolGate(session, entity=entity)
    return ToolNode(tools, wrap_tool_call=gate.wrap, awrap_tool_call=gate.awrap, **options)


class ToolGate:
    """The two wrappers that a `ToolNode` takes."""

    def __init__(self, session: Session | str | None = None, *, entity: Entity | None = None) -> None:
        self._checkpoint = Checkpoint(session, entity)

    def wrap(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolResult]) -> ToolResult:
        """For `wrap_tool_call`."""
        return self._refusal(request) or handler(request)

    async def awrap(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        """For `awrap_tool_call`."""
        return self._refusal(request) or await handler(request)

    def _refusal(self, request: ToolCallRequest) -> ToolMessage | None:
        call = request.tool_call
        try:
            self._checkpoint.check(call["name"], call["args"])
        except REFUSALS as refusal:
            return ToolMessage(str(refusal), name=call["name"], tool_call_id=call["id"], status="error")
        return None
