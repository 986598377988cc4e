"""The document behind the page: the fleet, the latest results and agents' questions."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from killswitch import plan
from killswitch.model import Halt, Level
from killswitch.serve.runs import Activity, Run, Serving
from killswitch.serve.web.questions import read_questions
from killswitch.serve.web.wording import headline, of_fleet, of_halt, of_run, reason_of
from killswitch.text import printable
from killswitch.threads import in_thread

PAUSE = 3.0
_QUESTIONS_PAUSE = 10.0  # Each reading starts a Python on every agent's server.
_SERVERS_A_SECOND = 50
_RESULT_SHOWN_FOR = 600.0
_ENTRIES_SEARCHED = 200
_RECENT = 8
_MOST_ASSETS = 5000


class Overview:
    """Reads the servers and the log for whoever has the page open."""

    def __init__(self, service: Serving, spawn: Callable[[Coroutine[Any, Any, None], bool], object]) -> None:
        self._service, self._spawn = service, spawn
        self._fleet = CachedRead(self._read_fleet, service.activity, PAUSE)
        self._recent = CachedRead(self._read_log, service.activity, PAUSE)
        self._questions = CachedRead(
            lambda: read_questions(service.switch), service.activity, _QUESTIONS_PAUSE
        )
        self._journal: asyncio.Future[list[Halt]] | None = None

    def refresh(self) -> None:
        """Begin the readings that are due."""
        self._fleet.pause = max(PAUSE, len(self._service.switch.inventory.servers) / _SERVERS_A_SECOND)
        for reading in (self._fleet, self._recent, self._questions):
            if reading.claim():
                self._spawn(reading.take(), False)

    async def document(self) -> dict[str, Any]:
        """How things stand. It never waits for a server."""
        version = self._service.activity.version
        journaled = await self._journaled()
        inventory, fleet = self._service.switch.inventory, self._fleet_since(journaled)
        halts = {halt.id: halt for halt in (*fleet.pop("halts", ()), *journaled)}
        ordered = sorted(halts.values(), key=lambda halt: (halt.level, halt.started_at), reverse=True)
        level = ordered[0].level if ordered else Level.NONE
        armed, servers = self._service.armed()
        traded = (asset for daemon in inventory.daemons.values() for asset in daemon.assets or ())
        scopes = {(halt.only, halt.servers if halt.only else ()): halt for halt in ordered}.values()
        return {
            "version": version,
            "now": time.time(),
            "inventory": inventory.name,
            "active_level": int(level),
            "halts": [of_halt(halt) for halt in ordered],
            "armed": armed,
            "servers": servers,
            "fleet": fleet,
            "runs": [of_run(run) for run in self._service.activity.runs if _stands(run, halts, level)],
            "recent": self._recent.view(),
            "questions": self._questions.view(),
            "known_assets": list(dict.fromkeys(traded))[:_MOST_ASSETS],
            "has_tokens": bool(inventory.registries),
            "headline": headline(ordered),
            "places": [{"name": name, "groups": server.groups} for name, server in inventory.servers.items()],
            "halted": sorted({name for one in scopes for name in plan.scope_of(inventory, one).servers}),
            "approvals": inventory.approvals.count
            if inventory.approvals and level >= inventory.approvals.level
            else 0,
        }

    def _fleet_since(self, journaled: list[Halt]) -> dict[str, Any]:
        """A command may halt without `serve`. A reading from before that would pass for its proof."""
        fleet = self._fleet.view()
        if not fleet["current"] or {halt.id for halt in journaled} <= {halt.id for halt in fleet["halts"]}:
            return fleet
        self._service.activity.touch()
        return self._fleet.view()

    async def _journaled(self) -> list[Halt]:
        """Behind a hung disk this gives up, and the servers' records are left to speak."""
        if self._journal is None or self._journal.done():
            self._journal = in_thread(self._service.switch.journal.active)
        reading = self._journal
        await asyncio.wait([reading], timeout=1)
        return reading.result() if reading.done() else []

    async def _read_fleet(self) -> dict[str, Any]:
        status = await self._service.switch.status_async()
        return {**of_fleet(status, self._service.switch.inventory), "halts": status.halts}

    async def _read_log(self) -> dict[str, Any]:
        journal = self._service.switch.journal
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
        return run.halt.id in active and (fresh or not (run.result and run.result.success))
    return fresh and (run.result is None or run.result.active_level == level)


def _entry(entry: dict[str, Any]) -> dict[str, Any]:
    texts = {key: printable(str(entry.get(key) or "")) for key in ("event", "at", "actor")}
    texts["reason"] = reason_of(str(entry.get("reason") or ""))
    return texts | {key: entry.get(key) for key in ("halt_id", "level", "assets", "only", "success")}


SLACK = 5.0


class CachedRead:
    """The latest answer of `read`, which is asked only while somebody looks, and never shown out of date."""

    def __init__(
        self, read: Callable[[], Awaitable[dict[str, Any]]], activity: Activity, pause: float
    ) -> None:
        self._read, self._activity, self.pause = read, activity, pause
        self._value: dict[str, Any] = {}
        self._error: str | None = None
        self._began = self._ended = 0.0
        self._epoch: int | None = None
        self._busy = False

    def claim(self) -> bool:
        """Whether it is time to read again. After a yes, the caller must run `take`."""
        if self._busy or (
            self._epoch == self._activity.epoch and time.monotonic() - self._ended < self.pause
        ):
            return False
        self._busy = True
        return True

    async def take(self) -> None:
        """Read, and tell those who wait."""
        began, epoch = time.monotonic(), self._activity.epoch
        try:
            self._value, self._error = await self._read(), None
        except Exception as error:
            self._value, self._error = {}, printable(f"{type(error).__name__}: {error}")
        self._began, self._ended, self._epoch, self._busy = began, time.monotonic(), epoch, False
        self._activity.notify()

    def view(self) -> dict[str, Any]:
        """`current` is false if a halt or a resume has overtaken it, or its successor is overdue."""
        age = time.monotonic() - self._began
        due_by = 2 * (self._ended - self._began) + self.pause + SLACK
        if self._epoch != self._activity.epoch or age > due_by or self._error:
            return {"current": False, "age": None, "error": self._error}
        return {"current": True, "age": round(age, 1), "error": None, **self._value}
