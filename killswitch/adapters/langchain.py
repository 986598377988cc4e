"""LangChain: `create_agent(model, tools, middleware=[GateMiddleware("scribe")])`."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import HumanMessage
from langgraph.prebuilt.tool_node import ToolCallRequest

from killswitch.adapters.checkpoint import Checkpoint, Entity
from killswitch.adapters.langgraph import ToolGate, ToolResult, model_check
from killswitch.session import Session


class GateMiddleware(AgentMiddleware):
    """List it last, so that a retry by other middleware is checked again."""

    def __init__(self, session: Session | str | None = None, *, entity: Entity | None = None) -> None:
        super().__init__()
        self._gate = ToolGate(session, entity=entity)
        self._checkpoint = Checkpoint(session)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        with self._model_call() as said:
            response = handler(request.override(messages=[*request.messages, *said]))
        return replace(response, result=[*said, *response.result])

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        with self._model_call() as said:
            response = await handler(request.override(messages=[*request.messages, *said]))
        return replace(response, result=[*said, *response.result])

    @contextlib.contextmanager
    def _model_call(self) -> Iterator[list[HumanMessage]]:
        said = [HumanMessage(text) for text in self._checkpoint.before_model()]
        token = model_check.set(self._checkpoint.pinned())
        try:
            yield said
        finally:
            model_check.reset(token)

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolResult]
    ) -> ToolResult:
        return self._gate.wrap(request, handler)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        return await self._gate.awrap(request, handler)
