"""A registry that is a table: which script to run, and what to try when it fails."""

import asyncio
import importlib
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from killswitch.actions.registries import verdicts
from killswitch.actions.registries.sql import Reading, Sql, Trouble, Way
from killswitch.actions.registries.sqlite import Sqlite
from killswitch.actions.registries.verdicts import Census, Verdict
from killswitch.inventory import MissingSecret
from killswitch.model import Halt
from killswitch.text import seconds
from killswitch.threads import in_thread

if TYPE_CHECKING:
    from killswitch.actions.registries.postgres import Postgres
    from killswitch.inventory import Inventory, Registry
    from killswitch.remote import Fleet

LOCK_SHARE = 0.3
"""Of the deadline, for each wait on a lock. There are two attempts, and the work itself."""
_LATE = 0.5
"""A database that has just run out of time says more about why than our own timeout would."""


class Table:
    """One act on one registry."""

    def __init__(self, registry: "Registry", inventory: "Inventory", fleet: "Fleet") -> None:
        self._registry, self._inventory, self._fleet = registry, inventory, fleet
        self._deadline = inventory.timing.deadline
        self._until: float | None = None

    async def revoke(self, halt: Halt) -> Verdict:
        return verdicts.of_revoke(self._registry, *await self._insist(Way(halt.id)))

    async def rehearse(self) -> Verdict:
        return verdicts.of_rehearsal(self._registry, *await self._insist(Way("", commit=False)))

    async def restore(self) -> Verdict:
        first = await self._run(lambda sql: sql.restore(skip_taken=False))
        if first.trouble not in (Trouble.REFUSED, Trouble.CHECK) or not _may_repeat(first):
            return verdicts.of_restore(first, "")
        # One original that a newer row holds by now must not keep all the others revoked.
        return verdicts.of_restore(await self._run(lambda sql: sql.restore(skip_taken=True)), first.error)

    async def census(self) -> Census | None:
        reading = await self._run(lambda sql: sql.census())
        if reading.trouble or reading.counts.get("hidden"):
            return None
        return Census(reading.counts["live"], reading.counts["revoked"])

    async def _insist(self, way: Way) -> tuple[Reading, str, str]:
        """Revoke, giving up only what stands in the way. Also gives why saving and waiting were given up."""
        unsaved = obstacle = ""
        while True:
            reading = await self._run(partial(Sql.revoke, way=way))
            if (
                reading.trouble is Trouble.LOCKED
                and "committed" not in reading.counts
                and not way.skip_locked
            ):
                way, obstacle = replace(way, skip_locked=True), reading.error
            elif not _may_repeat(reading):
                break
            elif reading.trouble is Trouble.CHECK and not way.hex_only:
                way = replace(way, hex_only=True)
            elif reading.trouble in (Trouble.REFUSED, Trouble.CHECK) and way.save:
                way, unsaved = replace(way, save=False), reading.error
            else:
                break
        return reading, unsaved, obstacle

    async def _run(self, build: Callable[[Sql], list[str]]) -> Reading:
        try:
            database = await self._database()
        except MissingSecret as error:
            return Reading({}, Trouble.REFUSED, str(error))
        except ImportError:
            return Reading(
                {}, Trouble.REFUSED, "psycopg is missing; install killswitch-orchestrator[postgres]"
            )
        left, limit = self._time_left()
        try:
            async with asyncio.timeout(limit):
                reading = await database.run(build, left, min(left, self._deadline * LOCK_SHARE))
        except TimeoutError:
            reading = Reading({}, Trouble.SILENT, f"no answer in {seconds(self._deadline)}")
        except ValueError as error:
            reading = Reading({}, Trouble.REFUSED, str(error))
        return replace(reading, error=f"{database.label}: {reading.error}")

    def _time_left(self) -> tuple[float, float | None]:
        """The time that the next script has, and when to stop waiting for it."""
        if self._registry.server:  # The fleet times each job, from when the server's turn comes.
            return self._deadline, None
        self._until = self._until or time.monotonic() + self._deadline
        left = max(self._until - time.monotonic(), 0.001)
        return left, left + _LATE

    async def _database(self) -> "Sqlite | Postgres":
        if not self._registry.postgres:
            return Sqlite(self._registry, self._inventory, self._fleet)
        dsn = self._registry.postgres.reveal()
        module = await in_thread(partial(importlib.import_module, f"{__package__}.postgres"))
        database: Postgres = module.Postgres(self._registry, self._inventory, dsn)
        return database


def _may_repeat(reading: Reading) -> bool:
    """Whether the table and the filters were sound, and nothing has been committed."""
    return "due" in reading.counts and "committed" not in reading.counts
