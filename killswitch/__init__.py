"""One command stops runaway bots and agents on every server, and says what it could not stop."""

# Names load on first use, so that `import killswitch.gate` costs a bot nothing else.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from killswitch.inventory import InventoryError
    from killswitch.model import FleetStatus, HaltResult, Level, Step, UsageError
    from killswitch.switch import KillSwitch

__all__ = ["FleetStatus", "HaltResult", "InventoryError", "KillSwitch", "Level", "Step", "UsageError"]

_HOMES = {"KillSwitch": "switch", "InventoryError": "inventory"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'killswitch' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"killswitch.{_HOMES.get(name, 'model')}"), name)
