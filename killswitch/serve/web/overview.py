"""The document behind the page."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from killswitch.model import Halt, Level
from killswitch.serve.web import questions, views
from killswitch.serve.web.activity import Run
from killswitch.serve.web.host import Host
from killswitch.serve.web.reading import Reading
from killswitch.text import printable
from killswitch.threads import in_thread

_PAUSE = 3.0
_QUESTIONS_PAUSE = 10.0  # Each reading starts a Python on every agent's server.
_SERVERS_A_SECOND = 50
_RESULT_SHOWN_FOR = 600.0
_ENTRIES_SEARCHED = 200
_RECENT = 8
_MOST_ASSETS = 200


class Overview:
    """Reads the servers and the log for whoever has the page open."""

    def __init__(self, host: Host, spawn: Callable[[Coroutine[Any, Any, None], bool], object]) -> None:
        self._host, self._spawn = host, spawn
        self._fleet = Reading(self._read_fleet, host.activity, _PAUSE)
        self._recent = Reading(self._read_log, host.activity, _PAUSE)
        self._questions = Reading(lambda: questions.read(host.switch), host.activity, _QUESTIONS_PAUSE)
        self._journal: asyncio.Future[list[Halt]] | None = None

    def refresh(self) -> None:
        """Begin the readings that are due."""
        self._fleet.pause = max(_PAUSE, len(self._host.switch.inventory.servers) / _SERVERS_A_SECOND)
        for reading in (self._fleet, self._recent, self._questions):
            if reading.claim():
                self._spawn(reading.take(), False)

    async def document(self) -> dict[str, Any]:
        """How things stand. It never waits for a server."""
        version = self._host.activity.version
        journaled = await self._journaled()
        inventory, fleet = self._host.switch.inventory, self._fleet_since(journaled)
        halts = {halt.id: halt for halt in (*fleet.pop("halts", ()), *journaled)}
        ordered = sorted(halts.values(), key=lambda halt: (halt.level, halt.started_at), reverse=True)
        level = ordered[0].level if ordered else Level.NONE
        armed, servers = self._host.armed()
        traded = (asset for daemon in inventory.daemons.values() for asset in daemon.assets or ())
        return {
            "version": version,
            "now": time.time(),
            "inventory": inventory.name,
            "active_level": int(level),
            "halts": [views.of_halt(halt) for halt in ordered],
            "armed": armed,
            "servers": servers,
            "fleet": fleet,
            "runs": [views.of_run(run) for run in self._host.activity.runs if _stands(run, halts, level)],
            "recent": self._recent.view(),
            "questions": self._questions.view(),
            "known_assets": list(dict.fromkeys(traded))[:_MOST_ASSETS],
            "has_tokens": bool(inventory.registries),
        }

    def _fleet_since(self, journaled: list[Halt]) -> dict[str, Any]:
        """A command may halt without `serve`. A reading from before that would pass for its proof."""
        fleet = self._fleet.view()
        if not fleet["current"] or {halt.id for halt in journaled} <= {halt.id for halt in fleet["halts"]}:
            return fleet
        self._host.activity.touch()
        return self._fleet.view()

    async def _journaled(self) -> list[Halt]:
        """Behind a hung disk this gives up, and the servers' records are left to speak."""
        if self._journal is None or self._journal.done():
            self._journal = in_thread(self._host.switch.journal.active)
        reading = self._journal
        await asyncio.wait([reading], timeout=1)
        return reading.result() if reading.done() else []

    async def _read_fleet(self) -> dict[str, Any]:
        status = await self._host.switch.status_async()
        return {**views.of_fleet(status), "halts": status.halts}

    async def _read_log(self) -> dict[str, Any]:
        journal = self._host.switch.journal
        entries = await in_thread(lambda: journal.read_log(_ENTRIES_SEARCHED))
        acts = [
            entry
            for entry in entries
            if entry.get("event") in ("halt", "resume") and not entry.get("dry_run")
        ]
        return {"entries": [_entry(entry) for entry in reversed(acts[-_RECENT:])]}


def _stands(run: Run, active: dict[str, Halt], level: Level) -> bool:
    """Whether a result still describes the fleet. Another controller may have overtaken it."""
    if run.ended is None:
        return True
    fresh = time.monotonic() - run.ended < _RESULT_SHOWN_FOR
    if run.halt:
        # A failed venue or hook shows in no reading of the servers, so a failure stays while its halt does.
        return run.halt.id in active and (fresh or not (run.result and run.result.success))
    return fresh and (run.result is None or run.result.active_level == level)


def _entry(entry: dict[str, Any]) -> dict[str, Any]:
    texts = {key: printable(str(entry.get(key) or "")) for key in ("event", "at", "actor", "reason")}
    return texts | {key: entry.get(key) for key in ("halt_id", "level", "assets", "success")}
