"""Keeps every link of a fleet up, and says how that stands."""

import asyncio
from typing import TYPE_CHECKING

from killswitch.inventory import Inventory
from killswitch.report.lines import names
from killswitch.serve.fleet import KeptFleet

if TYPE_CHECKING:
    from killswitch.serve.service import Service

_GATHER = 0.2
"""News within this long is told together."""
_MOST_CAUSES = 10


class Connections:
    """Prints `armed: N of M servers` after the first round, and again whenever that changes."""

    def __init__(self, service: "Service", inventory: Inventory) -> None:
        self._service = service
        self._changed = asyncio.Event()
        self.fleet = KeptFleet(inventory, lambda _: self._changed.set())
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        """Begin to connect, unless that has begun."""
        if not self._tasks:
            keepers = (link.keep() for link in self.fleet.links.values())
            self._tasks = [self._service.spawn(work) for work in (*keepers, self._tell())]

    def close(self) -> None:
        """Hang up."""
        for task in self._tasks:
            task.cancel()
        self.fleet.close()

    async def _tell(self) -> None:
        for link in self.fleet.links.values():
            await link.tried.wait()
        self._service.settle_memory()
        told: list[str] | None = None
        while True:
            self._changed.clear()
            if (unarmed := self.fleet.unarmed) != told:
                self._say(sorted({*unarmed} - {*(told or ())}), sorted({*(told or ())} - {*unarmed}))
                told = unarmed
            await self._changed.wait()
            await asyncio.sleep(_GATHER)

    def _say(self, lost: list[str], back: list[str]) -> None:
        service, armed = self._service, len(self.fleet.armed)
        for name in lost[:_MOST_CAUSES]:
            service.log("server_lost", f"not armed: {name}: {self.fleet.links[name].trouble}", server=name)
        if others := names(lost[_MOST_CAUSES:]):
            service.log("server_lost", f"not armed either: {others}", server=others)
        if back:
            service.log("server_returned", f"armed again: {names(back)}", server=names(back))
        service.say(f"armed: {armed} of {armed + len(self.fleet.unarmed)} servers")
        service.activity.touch()
