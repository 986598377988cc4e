"""The HTTP side of `serve`: alert routes, the JSON API, the page, /healthz and /metrics."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from killswitch.serve.web.activity import Activity
    from killswitch.serve.web.host import Host, SetupError, check, needs_rebind, serving

__all__ = ["Activity", "Host", "SetupError", "check", "needs_rebind", "serving"]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `killswitch token` does not pay for asyncio.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{'activity' if name == 'Activity' else 'host'}"), name)
