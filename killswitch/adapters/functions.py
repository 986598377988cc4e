"""A decorator for plain functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

from killswitch.adapters.checkpoint import Checkpoint, Entity
from killswitch.session import Session

F = TypeVar("F", bound=Callable[..., Any])


@overload
def gated(session: F, /) -> F: ...
@overload
def gated(session: Session | str | None = None, *, entity: Entity | None = None) -> Callable[[F], F]: ...
def gated(session: Any = None, *, entity: Entity | None = None) -> Any:
    """Check the gate before each call of a function, sync or async: `@gated` or `@gated("scribe")`."""
    if callable(session):
        return _wrap(session, Checkpoint(None, entity), entity)
    return lambda function: _wrap(function, Checkpoint(session, entity), entity)


def _wrap(function: F, checkpoint: Checkpoint, entity: Entity | None) -> F:
    signature = inspect.signature(function)
    name = getattr(function, "__name__", type(function).__name__)
    open_ended = [p.name for p in signature.parameters.values() if p.kind is p.VAR_KEYWORD]
    if isinstance(entity, str) and entity not in signature.parameters and not open_ended:
        raise ValueError(f"{name}() has no argument {entity!r}; use one of {', '.join(signature.parameters)}")

    def check(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        checkpoint.check(name, {**kwargs, **bound.arguments})

    # A coroutine is checked when it runs, which may be long after it was made.
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return await function(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(F, functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call))
