"""The gate before each tool call. Each framework has a module of its own, and none is required."""

from killswitch.adapters.checkpoint import gated

__all__ = ["gated"]
