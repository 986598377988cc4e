"""The only things that may refuse a halt: the PIN and the phrase."""

from killswitch.inventory import Inventory
from killswitch.model import Level
from killswitch.switch.pin import verify_pin
from killswitch.threads import in_thread

WRONG_PIN = "Invalid PIN"
WRONG_PHRASE = "Invalid confirmation phrase"
NO_PIN_SET = "No PIN is set: put what `killswitch pin` prints in the inventory's pin_hash, or write none"


def needs_pin(inventory: Inventory, level: Level) -> bool:
    """Whether halting at this level, or releasing it, takes the PIN."""
    return level >= Level.AGENTS and inventory.pin_hash != "none"


async def check_pin(inventory: Inventory, level: Level, pin: str | None) -> str | None:
    """Why this PIN will not do for this level, or None."""
    hashed = inventory.pin_hash
    if not needs_pin(inventory, level):
        return None
    if hashed is None:
        return NO_PIN_SET
    # scrypt is slow on purpose, and other halts share this loop.
    right = await in_thread(lambda: verify_pin(pin or "", hashed))
    return None if right else WRONG_PIN


async def check_halt(
    inventory: Inventory, level: Level, pin: str | None, phrase: str | None, *, without_pin: bool
) -> str | None:
    """Why the halt is refused, or None. `without_pin` never opens a full stop."""
    if without_pin and level is Level.AGENTS:
        return None
    if refusal := await check_pin(inventory, level, pin):
        return refusal
    return WRONG_PHRASE if level is Level.ALL and phrase != inventory.confirmation else None
