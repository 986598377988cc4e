"""Which firings have already made a halt. Kept in the journal, so that a restart forgets none."""

import asyncio
import contextlib
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from killswitch.journal import Journal
from killswitch.model import Halt
from killswitch.threads import in_thread

SPACE = "alerts"
_VERSION = 1
_DAY = 86400.0
_KEPT_FOR = 30 * _DAY
_MOST_CLAIMS = 1000


@dataclass(eq=False, slots=True)
class Claim:
    """The firings that share one halt."""

    keys: set[str]
    seen: float
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    halt_id: str | None = None
    unjournaled: Halt | None = None
    """The halt, for as long as the journal has not taken it and this claim."""
    failure: str = ""
    """Why no halt began."""
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class Firings:
    """The claims of one inventory. Looking up and claiming never wait, so two deliveries cannot race."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self._claims: dict[str, Claim] = {}
        self._by_key: dict[str, Claim] = {}
        self._saving = asyncio.Lock()
        for claim in sorted(_readable(stored), key=lambda claim: claim.seen):
            self._index(claim)

    def get(self, key: str) -> Claim | None:
        """The claim that holds this firing."""
        return self._by_key.get(key)

    def claim(self, keys: Iterable[str], now: float) -> Claim:
        """Take these firings for a halt that is about to begin."""
        return self._index(Claim(set(keys), now))

    def forget(self, keys: Iterable[str]) -> set[Claim]:
        """Let these firings halt again. Returns the claims that now need saving."""
        changed = set()
        for key in list(keys):
            if claim := self._by_key.pop(key, None):
                claim.keys.discard(key)
                changed.add(claim)
        return changed

    def drop(self, claim: Claim) -> None:
        """Give up a claim that was never saved."""
        self.forget(claim.keys)
        self._claims.pop(claim.id, None)

    def starting_with(self, prefix: str) -> list[str]:
        """The keys of one firing, whichever rules it hit."""
        return [key for key in self._by_key if key.startswith(prefix)]

    def renew(self, claim: Claim, now: float) -> bool:
        """Note that a firing goes on. True, about once a day, when that is worth saving."""
        if due := now - claim.seen > _DAY:
            claim.seen = now
        return due

    def expire(self, now: float) -> list[Claim]:
        """Forget the oldest claims, and return them for saving."""
        newest = sorted(self._claims.values(), key=lambda claim: -claim.seen)
        old = [c for rank, c in enumerate(newest) if rank >= _MOST_CLAIMS or now - c.seen > _KEPT_FOR]
        self.forget(key for claim in old for key in claim.keys)
        return old

    async def save(self, journal: Journal, claim: Claim) -> bool:
        """Write a claim as it now stands. False if the state folder did not take it."""
        async with self._saving:
            if not claim.keys:
                self._claims.pop(claim.id, None)
                return await in_thread(lambda: journal.delete(SPACE, claim.id))
            record = {
                "version": _VERSION,
                "halt_id": claim.halt_id,
                "seen": claim.seen,
                "keys": sorted(claim.keys),
            }
            return await in_thread(lambda: journal.put(SPACE, claim.id, record))

    def _index(self, claim: Claim) -> Claim:
        self.forget(claim.keys)
        self._claims[claim.id] = claim
        self._by_key.update(dict.fromkeys(claim.keys, claim))
        return claim


def _readable(stored: dict[str, Any]) -> Iterable[Claim]:
    """A record that cannot be read is skipped: at worst its alert halts once more."""
    for claim_id, record in stored.items():
        with contextlib.suppress(LookupError, TypeError, ValueError):
            if record["version"] == _VERSION and isinstance(record["halt_id"], str):
                claim = Claim(
                    set(map(str, record["keys"])), float(record["seen"]), claim_id, record["halt_id"]
                )
                claim.settled.set()
                yield claim
