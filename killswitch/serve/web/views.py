"""Results and statuses as the page shows them: folded, and in the same words as the command line."""

import time
from collections.abc import Iterable
from typing import Any

from killswitch.model import DaemonStatus, FleetStatus, Halt, HaltResult, State, Step
from killswitch.report.lines import Line, names, rows
from killswitch.report.result import failure_lines, result_lines, subject, target, verdict, warning_lines
from killswitch.serve.web.activity import Run
from killswitch.text import printable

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
        return "halted" if daemon.held else "halted, can restart"
    return "running, gated" if daemon.spared and daemon.state is State.RUNNING else daemon.state.value
