"""What `status` says of this controller: whether it is armed, and when a drill last passed."""

import asyncio
import time
from typing import Any

from killswitch.serve.asking import arming
from killswitch.switch import KillSwitch
from killswitch.switch.requests import timestamp
from killswitch.threads import in_thread


async def readiness(switch: KillSwitch) -> dict[str, Any]:
    """The keys `armed`, `serve` and `last_drill`."""
    armed, drill = await asyncio.gather(
        in_thread(lambda: arming(switch.inventory)), in_thread(lambda: _last_drill(switch))
    )
    return {**armed.to_dict(), "last_drill": drill}


def _last_drill(switch: KillSwitch) -> dict[str, Any] | None:
    try:
        at = float(switch.journal.items("drill")["last_pass"]["at"])
        return {"at": timestamp(at), "age": max(round(time.time() - at), 0)}
    except (LookupError, TypeError, ValueError, OverflowError, OSError):
        return None
