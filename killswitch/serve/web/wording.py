"""Results, halts and the fleet in the words of the page, which has no terminal and little room."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from killswitch.inventory import Inventory
from killswitch.model import (
    DaemonStatus,
    FleetStatus,
    Halt,
    HaltResult,
    Kind,
    Level,
    Role,
    State,
    Status,
    Step,
)
from killswitch.report.lines import Finding, Line, Tone, by_cause, names, rows
from killswitch.report.result import (
    failure_lines,
    hold_tally,
    result_lines,
    subject,
    target,
    verdict,
    warning_lines,
)
from killswitch.report.status import agent_stop_lines
from killswitch.serve.runs import Run
from killswitch.text import count, printable

_LATEST_STEPS = 8
_ID = r"[0-9]{8}T[0-9]{6}Z-[0-9a-f]{6}"
_FOR_A_TERMINAL = (
    (r" \(see --json\)", ""),
    (r"a resume with --restore-tokens restores them", "tap Restore tokens"),
    (rf"record of {_ID}(, {_ID})*", "record of the halt"),
    (rf" {_ID}", ""),
)
_STILL_REVOKED = re.compile(r"tokens in .* are still revoked;.*")


def shown(lines: Iterable[Line]) -> list[dict[str, str]]:
    """Without the commands and paths, which are for a terminal."""
    return [
        {"text": _reworded(rows(line)[0]), "tone": line.tone.name.lower()}
        for line in lines
        if line.text and not line.whole
    ]


def _reworded(text: str) -> str:
    for pattern, replacement in _FOR_A_TERMINAL:
        text = re.sub(pattern, replacement, text)
    return text


def reason_of(reason: str) -> str:
    """A halt's reason, without the ids that partial resumes have put before it."""
    rest, parts = re.subn(r"what remains of [\w-]+(: |$)", "", reason)
    return printable(", ".join(filter(None, (rest, "partly resumed"))) if parts else reason)


def headline(halts: Sequence[Halt]) -> str:
    """The highest level with its scope, so that a halt of one server never reads as one of the fleet."""
    level = max((halt.level for halt in halts), default=Level.NONE)
    highest = [halt for halt in halts if halt.level is level]
    only = names((name for halt in highest for name in halt.only), limit=4)
    scope = f", only {only}" if highest and all(halt.only for halt in highest) else ""
    return printable(level.title.capitalize() + scope)


def report(result: HaltResult) -> list[dict[str, str]]:
    """The verdict first, then the failures, then the rest. A preview has no verdict."""
    first = verdict(result)
    rest = [line for line in result_lines(result) if line != first]
    return shown(rest if result.dry_run else [first, *rest])


def of_halt(halt: Halt) -> dict[str, Any]:
    """Without its list of servers, which may be long."""
    texts = {
        "actor": halt.actor,
        "reason": reason_of(halt.reason),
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


def of_fleet(status: FleetStatus, inventory: Inventory) -> dict[str, Any]:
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
    by_server: dict[str, list[dict[str, str]]] = {}
    for daemon in status.daemons:
        tone = "bad" if _trouble(daemon, inventory) else "good" if daemon.state is State.RUNNING else "warn"
        caught = f", {count(daemon.restarts, 'restart')} caught" if daemon.restarts else ""
        row = {"name": printable(daemon.name), "role": daemon.role.value, "label": _label(daemon) + caught}
        by_server.setdefault(daemon.server, []).append({**row, "tone": tone})
    down = [one for one in status.daemons if one.halted and one.state is State.STOPPED]
    restarts = sum(one.restarts for one in down)
    return {
        "by_server": by_server,
        "trouble": shown(_trouble_lines(status, inventory)),
        "holds": hold_tally((one.held, one.watched) for one in down).removeprefix("; ")
        + (f"; {count(restarts, 'restart')} caught" if restarts else ""),
        "tokens_revoked": any(map(_STILL_REVOKED.fullmatch, status.warnings)),
        "success": status.success,
        "unfinished": any(not step.ok for step in status.unfinished),
        "daemons": sorted(daemons, key=lambda row: (row["ok"], row["state"] != State.UNKNOWN)),
        "lines": shown(
            [*failure_lines((*status.problems, *status.unfinished)), *warning_lines(status.warnings)]
        ),
    }


def _trouble(daemon: DaemonStatus, inventory: Inventory) -> str:
    """What is wrong with it, in a word."""
    if daemon.state is State.UNKNOWN:
        return "" if daemon.excused else "UNKNOWN"
    if not daemon.ok:
        return "STILL RUNNING"
    declared = inventory.daemons.get(daemon.name)
    return (
        "DOWN"
        if daemon.state is State.STOPPED and not daemon.halted and declared and not declared.scheduled
        else ""
    )


def _trouble_lines(status: FleetStatus, inventory: Inventory) -> Iterator[Line]:
    """Each cause once. A server that cannot be read is one finding, however many daemons it has."""
    unread = {
        step.server: step.detail
        for step in status.problems
        if step.status is Status.UNKNOWN and step.server and step.kind is Kind.RECORD and not step.ok
    }
    others = []
    for warning in status.warnings:
        if found := re.fullmatch(r"cannot tell whether (.*?) holds a halt: (.*)", warning):
            unread[found[1]] = found[2]
        elif not _STILL_REVOKED.fullmatch(warning):
            others.append(warning)
    findings = [
        Finding(
            word,
            Tone.BAD,
            one.server,
            one.name,
            "protected, and not running" if word == "DOWN" and one.role is Role.PROTECTED else one.detail,
        )
        for one in status.daemons
        if one.server not in unread and (word := _trouble(one, inventory))
    ]
    steps = (
        step for step in (*status.problems, *status.unfinished) if not step.ok and step.server not in unread
    )
    findings += [
        Finding(step.status.upper(), Tone.BAD, step.server, target(step), step.detail) for step in steps
    ]
    findings.sort(key=lambda finding: finding.label != "STILL RUNNING")
    silent = [
        Finding("NO ANSWER", Tone.BAD, name, "", why)
        for name, why in unread.items()
        if not inventory.servers[name].retired
    ]
    yield from by_cause([*findings, *silent])
    yield from (*agent_stop_lines(status), *warning_lines(others))


def _progress(step: Step) -> Line:
    return Line(" ".join(filter(None, (f"{step.status}:", step.server, target(step)))))


def _label(daemon: DaemonStatus) -> str:
    if not daemon.ok:
        return "STILL RUNNING" if daemon.state is State.RUNNING else "UNKNOWN"
    if daemon.state is State.STOPPED and daemon.halted:
        return "halted" if daemon.held else "halted, watched" if daemon.watched else "halted, can restart"
    return "running, gated" if daemon.spared and daemon.state is State.RUNNING else daemon.state.value
