"""Counting wrong guesses."""

import math
import time

_MOST_GUESSERS = 10_000


class Throttle:
    """Allows each guesser a few wrong guesses in any period."""

    def __init__(self, allowed: int, period: float) -> None:
        self._allowed, self._period = allowed, period
        self._guesses: dict[str, list[float]] = {}

    def guess(self, guesser: str) -> int:
        """Count a guess and return 0, or return the seconds until the next is allowed."""
        now = time.monotonic()
        recent = [at for at in self._guesses.pop(guesser, ()) if now - at < self._period]
        self._guesses[guesser] = recent
        if len(self._guesses) > _MOST_GUESSERS:
            del self._guesses[next(iter(self._guesses))]
        if len(recent) >= self._allowed:
            return math.ceil(recent[0] + self._period - now)
        recent.append(now)
        return 0

    def pardon(self, guesser: str) -> None:
        """Take back the latest guess, which was not wrong after all."""
        del self._guesses.get(guesser, [])[-1:]
