"""Keeps the active halts in force. Each round reads the servers and the journal afresh, so any number
of controllers can do this at once, and one that restarts carries on.
"""

import asyncio
import math
from collections.abc import Coroutine
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from killswitch import plan
from killswitch.model import Halt
from killswitch.plan import Plan, ServerPlan
from killswitch.remote import jobs
from killswitch.remote.folder import Folder
from killswitch.switch import breaches, rules
from killswitch.switch.armed import Kept, Log
from killswitch.switch.breaches import Sighting, Wanted
from killswitch.switch.context import Context
from killswitch.switch.mending import Mender
from killswitch.switch.reading import Memory, agree

if TYPE_CHECKING:
    from killswitch.actions.venues import Venues

ROUND = 1.0
_IDLE_LOOKS = 4
"""Servers read in each round that no halt covers. Another controller's halt is found on any that has it."""
_LEAST_LOOKS = 50
_IDLE_JOURNAL = 5
"""With no halt in sight, the journal is read once in this many rounds."""
_LACKING = 1.5
"""The other servers may be about to say that a halt which this one lacks was released."""
_ON_ITS_WAY = 3.0
"""More, for a halt that is newer than the connection: a cold command takes a while to reach every server."""
_UNWRITABLE = 60.0
_AT_WORK = "! ks_is_busy halting || ks_emit halting"


@dataclass(slots=True)
class _Watch:
    """What is known of a server since it was last armed."""

    looked: float = 0.0
    looking: bool = False
    judged: bool = False
    folder: Folder | None = None
    fresh: Sighting | None = None
    stopped: frozenset[str] = frozenset()
    lacking: dict[str, float] = field(default_factory=dict)
    """The halts whose record is missing, and since when."""
    sent: set[str] = field(default_factory=set)


class Enforcer:
    """Halts a server that lacks an active halt, and stops a daemon that has come back."""

    def __init__(self, context: Context, kept: Kept, venues: "Venues | None", log: Log) -> None:
        self._context, self._kept, self._log = context, kept, log
        self._mender = Mender(context, venues, log)
        self._clock = asyncio.get_running_loop().time
        self._watches: dict[str, _Watch] = {}
        self._memory = Memory()
        self._view = rules.View((), frozenset(), (), (), {})
        self._plans: dict[Halt, Plan] = {}
        self._wanted: dict[str, list[tuple[Halt, ServerPlan]]] = {}
        self._covered: set[str] = set()
        self._not_before = 0.0

    def give_way(self) -> None:
        """A halt is going out, and needs the processors more."""
        self._not_before = self._clock() + ROUND

    async def run(self) -> None:
        """Until cancelled."""
        async with asyncio.TaskGroup() as self._group:
            rounds = 0
            while True:
                began = self._clock()
                if looks := [self._spawn(self._look(name)) for name in self._choose()]:
                    await asyncio.wait(looks, timeout=ROUND / 2)
                await self._review(read_journal=rounds % _IDLE_JOURNAL == 0)
                for name, watch in self._watches.items():
                    self._judge(name, watch)
                rounds += 1
                await asyncio.sleep(began + ROUND - self._clock())
                await asyncio.sleep(self._not_before - self._clock())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        return self._group.create_task(work)

    def _choose(self) -> list[str]:
        """Every server that is newly armed, and of the others those that have waited longest."""
        armed = filter(self._kept.is_armed, self._context.inventory.servers)
        watches = self._watches = {name: self._watches.get(name) or _Watch() for name in armed}
        free = sorted(
            (n for n, watch in watches.items() if not watch.looking), key=lambda n: watches[n].looked
        )
        new = [name for name in free if not watches[name].looked]
        covered = [name for name in free[len(new) :] if name in self._covered]
        others = [name for name in free[len(new) :] if name not in self._covered]
        return [*new, *covered[: max(_LEAST_LOOKS, math.ceil(len(self._covered) / 2))], *others[:_IDLE_LOOKS]]

    async def _look(self, name: str) -> None:
        context, watch = self._context, self._watches[name]
        server, plans = context.inventory.servers[name], [one for _, one in self._wanted.get(name, ())]
        daemons = list(dict.fromkeys(daemon.name for one in plans for daemon in one.daemons))
        gated = {daemon for one in plans for daemon in one.gated}
        ask = [halt.id for halt in self._view.active]
        job = jobs.survey_job(context.site(server), [context.targets[d] for d in daemons], gated, ask)
        watch.looked, watch.looking = self._clock(), True
        outcome = await self._kept.ask(server, replace(job, body=f"{job.body}\n{_AT_WORK}"))
        seen = Sighting.of(outcome, daemons, context.inventory.name)
        watch.looking = False
        watch.folder, watch.fresh = (seen.folder, seen) if seen.folder.whole else (None, None)

    @property
    def _folders(self) -> dict[str, Folder]:
        return {name: watch.folder for name, watch in self._watches.items() if watch.folder}

    async def _review(self, *, read_journal: bool) -> None:
        """Work out which halts are active, and what each wants of each server."""
        context = self._context
        if read_journal or self._view.active or any(one.halts or one.notes for one in self._folders.values()):
            self._memory = await context.ask_journal(lambda j: Memory(j.active(), j.released()), self._memory)
        earlier, view = self._view, await agree(context, self._memory, self._folders)
        self._view = view
        self._tell_news(earlier)
        context.warnings.clear()
        # A record that cannot be read says nothing of what to stop. Gates refuse all the same.
        halts = [view.confined(halt) for halt in view.active if halt.inventory]
        halts.sort(key=lambda halt: halt.level, reverse=True)
        self._plans = {halt: self._plans.get(halt) or plan.make(context.inventory, halt) for halt in halts}
        self._covered = {
            name for halt in view.active for name in plan.scope_of(context.inventory, halt).servers
        }
        self._wanted = {}
        for halt, planned in self._plans.items():
            for one in planned.servers:
                self._wanted.setdefault(one.server.name, []).append((halt, one))

    def _tell_news(self, earlier: rules.View) -> None:
        known = {halt.id for halt in (*earlier.active, *self._memory.active)}
        for halt in (halt for halt in self._view.active if halt.id not in known):
            where = f" on {', '.join(halt.only)}" if halt.only else ""
            text = f"found the {halt.level.title} {halt.id}{where}, by {halt.actor or 'someone unknown'}"
            self._log("halt_found", f"{text}: {halt.reason}" if halt.reason else text, halt_id=halt.id)
        for halt_id in (halt_id for halt_id in self._view.dropped if halt_id not in earlier.dropped):
            self._log("release_found", f"most servers have released {halt_id}", halt_id=halt_id)

    def _judge(self, name: str, watch: _Watch) -> None:
        seen, watch.fresh = watch.fresh, None
        if seen is None:
            return
        wanted: Wanted = self._wanted.get(name, [])
        wanted = wanted and breaches.binding(wanted, seen.folder, self._folders)
        now, absent = self._clock(), [halt.id for halt, _ in wanted if halt.id not in seen.folder.halts]
        since, watch.judged = now + (_ON_ITS_WAY if watch.judged else 0.0), True
        watch.lacking = {halt_id: watch.lacking.get(halt_id, since) for halt_id in absent}
        watch.sent.intersection_update(absent)
        busy = seen.busy or self._mender.is_at_work(name)
        # A second TERM makes many a daemon give up its clean exit, so one in its grace is left to that halt.
        suspects, watch.stopped = watch.stopped if busy else seen.running, seen.stopped
        if not busy and (missed := self._missed(wanted, watch)):
            for halt, _ in missed:
                # If the folder will not take the record, only the daemons are stopped meanwhile.
                watch.lacking[halt.id] = now + _UNWRITABLE
                watch.sent.add(halt.id)
            self._mend(missed, returned=True)
        else:
            arrived = [(halt, one) for halt, one in wanted if halt.id in watch.sent or halt.id not in absent]
            due = [daemon for daemon in suspects if self._mender.is_due(name, daemon)]
            for escape in breaches.escapes(arrived, seen, due):
                self._mend([escape], returned=False)

    def _missed(self, wanted: Wanted, watch: _Watch) -> Wanted:
        return [
            (halt, one)
            for halt, one in wanted
            if halt.id in watch.lacking and self._clock() >= watch.lacking[halt.id] + self._patience(halt)
        ]

    def _patience(self, halt: Halt) -> float:
        """Until some server has it, a halt may be waiting for its `before` hooks."""
        hooks = self._context.inventory.hooks.values()
        if any(halt.id in folder.halts for folder in self._folders.values()):
            return _LACKING
        first = (hook.timeout for hook in hooks if hook.when == "before" and hook.level <= halt.level)
        return _LACKING + max(first, default=0.0)

    def _mend(self, orders: Wanted, *, returned: bool) -> None:
        self._spawn(self._mender.mend(orders, self._venues_of, returned=returned))

    def _venues_of(self, halt: Halt) -> Plan | None:
        """Orders are cancelled on no single server's word, and not once a resume has begun."""
        resumed = any(halt.id in folder.released for folder in self._folders.values())
        return None if resumed or halt.id in self._view.hearsay else self._plans.get(halt)
