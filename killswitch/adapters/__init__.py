"""The gate in an agent's loop. Each framework has a module of its own, and none is required."""

from killswitch.adapters.checkpoint import gated
from killswitch.adapters.guarding import guard

__all__ = ["gated", "guard"]
