"""FastMCP: `server.add_middleware(GateMiddleware("tools"))`."""

from typing import Any

from fastmcp.exceptions import ToolError
from fastmcp.server.middleware import CallNext, Middleware, MiddlewareContext

from killswitch.adapters.checkpoint import REFUSALS, Checkpoint, Entity
from killswitch.gate import StopInterrupt
from killswitch.session import Session


class GateMiddleware(Middleware):
    """Refuses the call and leaves the server up, so that it serves again once the stop is cleared."""

    def __init__(self, session: Session | str | None = None, *, entity: Entity | None = None) -> None:
        self._checkpoint = Checkpoint(session, entity)

    async def on_call_tool(self, context: MiddlewareContext[Any], call_next: CallNext[Any, Any]) -> Any:
        try:
            self._checkpoint.check(context.message.name, context.message.arguments or {})
            # A tool may ask the gate too, and its StopInterrupt would end the server.
            return await call_next(context)
        except (StopInterrupt, *REFUSALS) as refusal:
            raise ToolError(str(refusal)) from None
