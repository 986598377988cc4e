"""pydantic-ai: `Agent(model, capabilities=[Gate("scribe")])`."""

from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing
from typing import Any, cast

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import SkipToolExecution
from pydantic_ai.messages import AgentStreamEvent, ToolCallPart
from pydantic_ai.models import ModelRequestContext

from killswitch.adapters.checkpoint import REFUSALS, Checkpoint, Entity
from killswitch.session import Session


class Gate(AbstractCapability[Any]):
    """Covers every toolset of one agent. An agent that a tool delegates to needs its own."""

    def __init__(self, session: Session | str | None = None, *, entity: Entity | None = None) -> None:
        super().__init__()
        self._checkpoint = Checkpoint(session, entity)

    @property
    def has_wrap_run_event_stream(self) -> bool:
        """If this were true, a run that does not stream would be made to."""
        return False

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        ctx.enqueue(*self._checkpoint.before_model())
        return request_context

    async def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        async with aclosing(
            cast("AsyncGenerator[AgentStreamEvent]", super().wrap_run_event_stream(ctx, stream=stream))
        ) as events:
            async for event in events:
                self._checkpoint.check_stop()
                yield event

    async def before_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: dict[str, Any]
    ) -> dict[str, Any]:
        try:
            self._checkpoint.check(call.tool_name, args)
        except REFUSALS as refusal:
            raise SkipToolExecution(str(refusal)) from refusal
        return args
