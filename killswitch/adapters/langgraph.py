"""LangGraph: `gated_tool_node(tools, "scribe")` for `ToolNode(tools)`, and `gated_model(model, "scribe")`."""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.tracers.context import register_configure_hook
from langgraph.prebuilt.tool_node import ToolCallRequest, ToolNode
from langgraph.types import Command

from killswitch.adapters.checkpoint import REFUSALS, Checkpoint, Entity, StopError
from killswitch.gate import StopInterrupt, check_agents
from killswitch.session import Session, current

ToolResult = ToolMessage | Command[Any]


class _ModelCheck(BaseCallbackHandler):
    """Checks before a model's call and between its chunks, in the thread or task that makes the call."""

    raise_error = run_inline = True

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check

    def on_chat_model_start(self, *_: Any, **__: Any) -> None:
        self._check()

    def on_llm_new_token(self, *_: Any, **__: Any) -> None:
        try:
            self._check()
        except StopInterrupt as stop:
            raise StopError.of(stop) from None

    on_llm_start, on_stream_event = on_chat_model_start, on_llm_new_token


def _check_whoever_calls() -> None:
    check = model_check.get()
    (check or (Checkpoint().check_stop if current() else check_agents))()


model_check: ContextVar[Callable[[], None] | None] = ContextVar("killswitch_model_check", default=None)
"""The check of the middleware whose model call is under way."""
# A graph's model node is the user's own code, so every model call of this process is checked.
register_configure_hook(ContextVar("killswitch_models", default=_ModelCheck(_check_whoever_calls)), True)  # noqa: B039


def gated_model(model: Runnable[Any, Any], session: Session | str | None = None) -> Runnable[Any, Any]:
    """The model, with its tools already bound, under this session. It also gets an operator's messages."""
    checkpoint = Checkpoint(session)

    def steer(given: Any) -> Any:
        said = [HumanMessage(text) for text in checkpoint.said_in_step()]
        messages = given.to_messages() if isinstance(given, PromptValue) else given
        return [*([messages] if isinstance(messages, str) else messages), *said] if said else given

    return RunnableLambda(steer) | model.with_config(callbacks=[_ModelCheck(checkpoint.check_stop)])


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
