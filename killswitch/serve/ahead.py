"""Keeps each armed server's look-ahead fresh, so that a halt can signal before it scans.

remote/lib/ahead.sh is the other end. A look that is missing or out of date only makes a halt slower.
"""

import asyncio
import contextlib
import random
from collections.abc import Callable

from killswitch.inventory import Server
from killswitch.model import Halt, Level
from killswitch.remote import Job, Outcome, jobs
from killswitch.remote.fleet import ServerSession
from killswitch.remote.state import number_in
from killswitch.serve.connections import KeptFleet
from killswitch.switch.context import Context
from killswitch.switch.halt import targets_of
from killswitch.text import count

FIRST_PAUSE = 1.0
"""After a resume or a new connection, daemons are about to start. The pause then doubles."""
LONGEST_PAUSE = 5.0
CHECKS_A_SECOND = 2
"""In a large fleet, the pause grows so that there are no more than these."""
REST = 1.5
"""Seconds of rest for each hundredth of a second that a server has spent on looking."""
_LEVELS = (Level.TRADING, Level.AGENTS, Level.ALL)


class LookAhead:
    """Prints how many daemons it has found, once every armed server has had its first look."""

    def __init__(self, context: Context, fleet: KeptFleet, say: Callable[[str], None]) -> None:
        self._context, self._fleet, self._say = context, fleet, say
        self._due = {name: asyncio.Event() for name in context.inventory.servers}
        self.found: dict[str, int] = {}
        """For each server, how many daemons its latest look found."""
        self._looked = asyncio.Event()

    def hurry(self) -> None:
        """A halt has been released."""
        for due in self._due.values():
            due.set()

    async def run(self) -> None:
        """Until cancelled."""
        inventory = self._context.inventory
        halts: dict[str, list[Job]] = {}
        for halt in (Halt("", level, inventory.name) for level in _LEVELS):
            for plan in self._context.layout.servers(halt):
                site, targets = self._context.site(plan.server), targets_of(self._context, plan)
                halts.setdefault(plan.server.name, []).append(jobs.halt_job(site, halt, "", targets, (), ()))
        async with asyncio.TaskGroup() as group:
            for server in inventory.servers.values():
                group.create_task(self._keep_fresh(server, halts[server.name]))
            for link in self._fleet.links.values():
                await link.tried.wait()
            while not self.found.keys() >= set(self._fleet.armed):
                self._looked.clear()
                await self._looked.wait()
            self._say(f"looked ahead: {count(sum(self.found.values()), 'daemon')} can be signalled first")

    async def _keep_fresh(self, server: Server, halts: list[Job]) -> None:
        link, due = self._fleet.links[server.name], self._due[server.name]
        longest = max(LONGEST_PAUSE, len(self._due) / CHECKS_A_SECOND)
        known, pause = None, FIRST_PAUSE
        while True:
            session = await link.until_armed()
            pause = FIRST_PAUSE if due.is_set() or session is not known else min(2 * pause, longest)
            known = session
            due.clear()
            for job in halts:
                session.prepare(job)
            rest = REST * await self._refresh(server, session)
            self._looked.set()
            await asyncio.sleep(max(rest, FIRST_PAUSE))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause * random.uniform(0.8, 1.2) - max(rest, FIRST_PAUSE)):
                    await due.wait()

    async def _refresh(self, server: Server, session: ServerSession) -> int:
        """Returns the processor time that this took there, in hundredths of a second."""
        outcomes = []
        if not session.shell.is_helper and (both := jobs.look_jobs(self._context.site(server))):
            check, look = both
            outcomes.append(await self._fleet.ask(server, check))
            if _said(outcomes[0], "stale"):
                session.prepare(look)
                session.tell("ks_open_look")
                outcomes.append(await self._fleet.ask(server, look))
                session.tell("ks_take_look")
                self.found[server.name] = len(_said(outcomes[1], "ahead"))
        self.found.setdefault(server.name, 0)
        return sum(number_in(cost) + 1 for outcome in outcomes for cost in _said(outcome, "cost"))


def _said(outcome: Outcome, name: str) -> list[str]:
    return [event.padded(1)[0] for event in outcome.events if event.name == name]
