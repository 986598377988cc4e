"""pydantic-ai: `Agent(model, capabilities=[Gate("scribe")])`."""

from typing import Any

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import SkipToolExecution
from pydantic_ai.messages import ToolCallPart

from killswitch.adapters.checkpoint import REFUSALS, Checkpoint, Entity
from killswitch.session import Session


class Gate(AbstractCapability[Any]):
    """Covers every toolset of one agent. An agent that a tool delegates to needs its own."""

    def __init__(self, session: Session | str | None = None, *, entity: Entity | None = None) -> None:
        super().__init__()
        self._checkpoint = Checkpoint(session, entity)

    async def before_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: dict[str, Any]
    ) -> dict[str, Any]:
        try:
            self._checkpoint.check(call.tool_name, args)
        except REFUSALS as refusal:
            raise SkipToolExecution(str(refusal)) from refusal
        return args
