"""The document behind the page: the fleet, the latest results and agents' questions."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any

from killswitch.agents import operate
from killswitch.model import DaemonStatus, FleetStatus, Halt, HaltResult, Level, Role, State, Step
from killswitch.report.lines import Finding, Line, Tone, folded, names, rows
from killswitch.report.result import failure_lines, result_lines, subject, target, verdict, warning_lines
from killswitch.serve.runs import Activity, Run, Serving
from killswitch.switch import KillSwitch
from killswitch.text import printable
from killswitch.threads import in_thread

PAUSE = 3.0
_QUESTIONS_PAUSE = 10.0  # Each reading starts a Python on every agent's server.
_SERVERS_A_SECOND = 50
_RESULT_SHOWN_FOR = 600.0
_ENTRIES_SEARCHED = 200
_RECENT = 8
_MOST_ASSETS = 200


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
        return {**of_fleet(status), "halts": status.halts}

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
    texts = {key: printable(str(entry.get(key) or "")) for key in ("event", "at", "actor", "reason")}
    return texts | {key: entry.get(key) for key in ("halt_id", "level", "assets", "success")}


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


_LATEST_STEPS = 8


def shown(lines: Iterable[Line]) -> list[dict[str, str]]:
    """Without the commands and paths, which are for a terminal."""
    return [
        {"text": rows(line)[0], "tone": line.tone.name.lower()}
        for line in lines
        if line.text and not line.whole
    ]


def report(result: HaltResult) -> list[dict[str, str]]:
    """The verdict first, then the failures, then the rest. A preview has no verdict."""
    headline = verdict(result)
    rest = [line for line in result_lines(result) if line != headline]
    return shown(rest if result.dry_run else [headline, *rest])


def of_halt(halt: Halt) -> dict[str, Any]:
    """Without its list of servers, which may be long."""
    texts = {
        "actor": halt.actor,
        "reason": halt.reason,
        "subject": subject(halt.level, halt.assets, halt.only),
    }
    plain = {key: value for key, value in halt.to_dict().items() if key != "servers"}
    return plain | {key: printable(text) for key, text in texts.items()}


def of_run(run: Run) -> dict[str, Any]:
    """A halt or a resume, so far."""
    if run.result:
        lines = report(run.result)
    else:
        good = [step for step in run.steps if step.ok][-_LATEST_STEPS:]
        lines = shown([*failure_lines(run.steps, halting=run.action == "halt"), *map(_progress, good)])
    return {
        "action": run.action,
        "actor": printable(run.actor),
        "halt": of_halt(run.halt) if run.halt else None,
        "running": run.ended is None,
        "age": None if run.ended is None else round(time.monotonic() - run.ended, 1),
        "success": run.result.success if run.result else None,
        "reported": len(run.steps),
        "lines": lines,
    }


def of_fleet(status: FleetStatus) -> dict[str, Any]:
    """Each daemon once for each state that it is in, with trouble first."""
    groups: dict[tuple[bool, str, str, str, str], list[str]] = {}
    for daemon in status.daemons:
        key = (daemon.ok, daemon.name, daemon.role.value, daemon.state.value, _label(daemon))
        groups.setdefault(key, []).append(daemon.server)
    daemons = [
        {
            "name": printable(name),
            "role": role,
            "state": state,
            "label": label,
            "ok": ok,
            "servers": names(servers),
        }
        for (ok, name, role, state, label), servers in groups.items()
    ]
    return {
        "success": status.success,
        "unfinished": any(not step.ok for step in status.unfinished),
        "daemons": sorted(daemons, key=lambda row: (row["ok"], row["state"] != State.UNKNOWN)),
        "lines": shown(
            [*failure_lines((*status.problems, *status.unfinished)), *warning_lines(status.warnings)]
        ),
    }


def _progress(step: Step) -> Line:
    return Line(" ".join(filter(None, (f"{step.status}:", step.server, target(step)))))


def _label(daemon: DaemonStatus) -> str:
    if not daemon.ok:
        return "STILL RUNNING" if daemon.state is State.RUNNING else "UNKNOWN"
    if daemon.state is State.STOPPED and daemon.halted:
        return "halted" if daemon.held else "halted, watched" if daemon.watched else "halted, can restart"
    return "running, gated" if daemon.spared and daemon.state is State.RUNNING else daemon.state.value


_MOST_QUESTIONS = 100


async def read_questions(switch: KillSwitch) -> dict[str, Any]:
    """The oldest questions, and a line for each place that could not be asked."""
    inventory = switch.inventory
    agents = (daemon for daemon in inventory.daemons.values() if daemon.role is Role.AGENT)
    servers = dict.fromkeys(
        name for agent in agents for name in agent.servers if not inventory.servers[name].retired
    )
    results = await asyncio.gather(*(_ask(switch, server) for server in (None, *servers)))
    # This machine may be one of the servers too, and then gives its questions twice.
    found = {
        (one["id"], one["asked_at"]): _plain(one, result["server"])
        for result in results
        for one in result.get("questions", ())
    }
    failed = (result for result in results if not result["success"])
    return {
        "open": sorted(found.values(), key=lambda question: question["asked_at"])[:_MOST_QUESTIONS],
        "lines": shown(
            folded(Finding("NOT ASKED", Tone.WARN, one["server"], "", one["error"]) for one in failed)
        ),
    }


async def answer_question(
    switch: KillSwitch, server: str | None, question_id: Any, text: str, actor: str
) -> str | None:
    """Answer as `actor`. Returns why not. Its gate folder is found here, never taken from a browser."""
    listed = await _ask(switch, server)
    question = next((one for one in listed.get("questions", ()) if one["id"] == question_id), None)
    if question is None:
        return listed["error"] or "That question is not open; somebody may have answered it"
    result = await operate(
        "answer",
        {"question_id": question_id, "text": text, "run": question["run"]},
        actor=actor,
        journal=switch.journal,
        inventory=switch.inventory,
        server=server,
        user=question["user"] if server else None,
    )
    return None if result["success"] else str(result["error"])


async def _ask(switch: KillSwitch, server: str | None) -> dict[str, Any]:
    return await operate("questions", actor="serve", journal=None, inventory=switch.inventory, server=server)


def _plain(question: dict[str, Any], server: str | None) -> dict[str, Any]:
    """A model wrote these, so nothing in them may reorder or hide what the operator reads."""
    texts = {
        key: printable(" ".join(str(question[key]).split())) for key in ("session_id", "question", "context")
    }
    choices = [printable(choice, 200) for choice in question["choices"][:20]]
    return {
        "id": question["id"],
        "server": server,
        "asked_at": question["asked_at"],
        "choices": choices,
        **texts,
    }
