"""How fast requests may go to a venue."""

import asyncio
import time


class Pace:
    """A token bucket in ccxt's units of cost.

    It replaces ccxt's own, which earns nothing while idle and allows no burst: on Kraken, that
    puts three seconds between a listing and the first cancel.
    """

    def __init__(self, seconds_each: float, burst: float) -> None:
        self._each, self._credit = seconds_each, seconds_each * burst
        self._paid_until = self._paused_until = float("-inf")

    async def take(self, cost: float | None = None) -> None:
        """Wait until a request of this cost may go."""
        cost = 1 if cost is None else cost
        while (wait := max(self._paused_until, self._paid_until if cost else 0) - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        self._paid_until = max(self._paid_until, time.monotonic() - self._credit) + cost * self._each

    def pause(self, seconds: float) -> None:
        """Send nothing for a while, as the venue asked."""
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)
