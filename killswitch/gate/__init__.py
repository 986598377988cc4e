"""The stop inside the process: a bot asks before each order, and an agent before each tool call."""

from killswitch.gate.errors import HandsOffError, StopInterrupt
from killswitch.gate.halts import check_agents, check_trading

# The stop protocol loads on first use, so that a bot and `killswitch-gate trading` do not pay for it.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from killswitch.gate.hands_off import HandsOffEntry
    from killswitch.gate.protocol import StopProtocol
    from killswitch.gate.stops import StopAck

__all__ = [
    "HandsOffEntry",
    "HandsOffError",
    "StopAck",
    "StopInterrupt",
    "StopProtocol",
    "check_agents",
    "check_trading",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'killswitch.gate' has no attribute {name!r}")
    from killswitch.gate import protocol

    return getattr(protocol, name)
