"""LangChain: `create_agent(model, tools, middleware=[GateMiddleware("scribe")])`."""

from collections.abc import Awaitable, Callable

from langchain.agents.middleware import AgentMiddleware
from langgraph.prebuilt.tool_node import ToolCallRequest

from killswitch.adapters.checkpoint import Entity
from killswitch.adapters.langgraph import ToolGate, ToolResult
from killswitch.session import Session


class GateMiddleware(AgentMiddleware):
    """List it last, so that a retry by other middleware is checked again."""

    def __init__(self, session: Session | str | None = None, *, entity: Entity | None = None) -> None:
        super().__init__()
        self._gate = ToolGate(session, entity=entity)

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolResult]
    ) -> ToolResult:
        return self._gate.wrap(request, handler)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        return await self._gate.awrap(request, handler)
