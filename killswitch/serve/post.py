"""All that `serve` keeps up for one version of the inventory. A reload makes another."""

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from killswitch.actions.venues import Venues
from killswitch.inventory import Inventory
from killswitch.journal import Journal
from killswitch.paths import state_root
from killswitch.remote import jobs
from killswitch.serve.connections import Connections
from killswitch.serve.enforce import Enforcer
from killswitch.serve.lease import Leases
from killswitch.switch import KillSwitch
from killswitch.switch.context import Context

if TYPE_CHECKING:
    from killswitch.serve.service import Service

_MARKETS_LAST = 3600.0
_VENUE_RETRY = 60.0
_LONGEST_RUN = 600.0


class Post:
    """The switch with its connections and venues. The connections outlast a reload that leaves them alone."""

    def __init__(self, service: "Service", inventory: Inventory, earlier: "Post | None" = None) -> None:
        self._service, self._inventory = service, inventory
        if earlier and _same_servers(earlier._inventory, inventory):
            self._connections: Connections = earlier._connections
        else:
            self._connections = Connections(service, inventory)
        self.fleet = self._connections.fleet
        self._venues = Venues(inventory) if inventory.venues else None
        self.switch = KillSwitch(inventory, fleet=self.fleet, venues=self._venues, announce=service.announce)
        self._context = Context(inventory, self.switch.journal, self.fleet)
        self.logbook = Journal(inventory.name)
        """For the entries of `serve` itself, so that it never takes a halt's warnings."""
        self.enforcer = Enforcer(self._context, self.fleet, self._venues, service.log)
        self._leases = Leases(self._context, self.fleet, _controller(inventory), service.log)
        self._duties: list[asyncio.Task[None]] = []

    def start(self) -> None:
        """Arm the servers and the venues."""
        for name, link in self.fleet.links.items():
            link.needs = jobs.preload(self._context.site(self._inventory.servers[name]))
            link.deadline = self._inventory.timing.deadline
            if link.session:
                link.session.load(link.needs)
        self._connections.start()
        secrets = self._inventory.secret_names - {"KILLSWITCH_PIN"}
        if missing := sorted(name for name in secrets if not os.environ.get(name)):
            self._service.say(
                f"warning: its environment lacks {', '.join(missing)}; set that, and restart it"
            )
        duties = [self.enforcer.run, self._leases.hold, self._warm_venues]
        self._duties = [self._service.spawn(self._persist(duty)) for duty in duties]

    async def stand_down(self) -> None:
        """End the duties, as a clean shutdown does: with the leases disarmed."""
        await self._leases.leave()
        self._end_duties()

    async def give_way(self, successor: "Post") -> None:
        """End the duties, and hang up once the halts that began here are over."""
        self._duties[0].cancel()  # The successor enforces, and may protect what this inventory would stop.
        await self._leases.leave(successor._inventory)
        self._end_duties()
        activity = self._service.activity
        runs, give_up = list(activity.runs), asyncio.get_running_loop().time() + _LONGEST_RUN
        try:
            await asyncio.sleep(1.0)  # One that is still at its PIN is not listed yet.
            runs += activity.runs
            while any(run.ended is None for run in runs) and asyncio.get_running_loop().time() < give_up:
                await asyncio.sleep(0.2)
        finally:
            await self.close(hang_up=successor._connections is not self._connections)

    async def close(self, *, hang_up: bool = True) -> None:
        """Let go of everything. Leases stay as they are."""
        self._end_duties()
        if hang_up:
            self._connections.close()
        if self._venues:
            await self._venues.close()

    def _end_duties(self) -> None:
        for duty in self._duties:
            duty.cancel()

    async def _persist(self, duty: Callable[[], Awaitable[None]]) -> None:
        """A fault of ours must not leave halts unenforced, or let a lease run out."""
        while True:
            try:
                return await duty()
            except Exception as error:
                cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                self._service.say(f"warning: unexpected {type(cause).__name__} in {duty.__qualname__}")
            await asyncio.sleep(1.0)

    async def _warm_venues(self) -> None:
        told: list[str] = []
        while self._venues:
            problems = await self._venues.warm()
            for problem in (problem for problem in problems if problem not in told):
                self._service.say(f"warning: {problem}")
            if not problems:
                self._service.say(f"venues ready: {', '.join(self._inventory.venues)}")
            told = problems
            await asyncio.sleep(_VENUE_RETRY if problems else _MARKETS_LAST)


def _controller(inventory: Inventory) -> str:
    """The same after a restart, and another for any `serve` that can run beside this one."""
    place = (os.uname().nodename, state_root(), os.path.normpath(inventory.path))
    return hashlib.sha256(os.fsencode("\0".join(place))).hexdigest()[:16]


def _same_servers(old: Inventory, new: Inventory) -> bool:
    """A local shell and `ssh` inherit an environment from which the secrets were taken."""
    return (old.servers, old.secret_names) == (new.servers, new.secret_names)
