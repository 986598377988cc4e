"""The report of `status`: what is wrong, what runs, which halts are in force, and how ready the next is."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from killswitch.model import DaemonStatus, FleetStatus, Halt, Level, State
from killswitch.report.lines import (
    CommandLine,
    Finding,
    Line,
    Tone,
    folded,
    halt_words,
    names,
    paragraphs,
    repeated,
)
from killswitch.report.result import (
    failure_lines,
    hold_tally,
    in_order,
    remark_lines,
    subject,
    target,
    warning_lines,
)
from killswitch.text import count

_HERE = CommandLine()
_STATES = (
    "Unknown:",
    "Excused:",
    "Running:",
    "Spared:",
    "Stopped:",
    "Halted, can restart:",
    "Halted, watched:",
    "Halted:",
)
_NEWEST = 10
_UNARMED = {
    "absent": Line("Not armed: no `serve` runs here"),
    "silent": Line("Not armed: `serve` does not answer", Tone.WARN),
    "different": Line("Not armed: `serve` holds another version of the inventory", Tone.WARN),
}
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60))


def status_lines(status: FleetStatus, commands: CommandLine = _HERE, only: Sequence[str] = ()) -> list[Line]:
    """The whole report."""
    return paragraphs(
        [*_escapees(status), *failure_lines(status.problems), *_unfinished(status)],
        remark_lines((*status.problems, *status.unfinished)),
        _daemons(status),
        halt_lines(status.halts),
        agent_stop_lines(status),
        warning_lines(status.warnings),
        [
            *_verdict(status),
            *(Line(f"Next: {commands.spell(*words)}", Tone.STRONG, True) for words in _advice(status, only)),
        ],
    )


def agent_stop_lines(status: FleetStatus) -> list[Line]:
    """Where `agent stop --all` is in force."""
    label = "All agent sessions are stopped on"
    return folded(Finding(label, Tone.WARN, step.server, "", step.detail) for step in status.agents_stopped)


def _escapees(status: FleetStatus) -> list[Line]:
    """The daemons that should be down, and are not known to be."""

    def finding(daemon: DaemonStatus) -> Finding:
        remark = "should be down" if daemon.state is State.RUNNING else "assume running"
        detail = "; ".join(filter(None, (daemon.detail, "" if remark in daemon.detail else remark)))
        return Finding(daemon.state.upper(), Tone.BAD, daemon.server, daemon.name, detail)

    wrong = (daemon for daemon in status.daemons if not daemon.ok)
    return folded(map(finding, sorted(wrong, key=lambda daemon: (daemon.state, daemon.server))))


def _unfinished(status: FleetStatus) -> list[Line]:
    steps = in_order(step for step in status.unfinished if not step.ok)
    return folded(Finding("NOT RESUMED", Tone.BAD, s.server, target(s), s.detail) for s in steps)


def _daemons(status: FleetStatus) -> list[Line]:
    told = {(step.server, step.detail) for step in status.problems}
    findings = [
        Finding(_state(d), Tone.PLAIN, d.server, d.name, "" if (d.server, d.detail) in told else _detail(d))
        for d in status.daemons
        if d.ok
    ]
    return folded(sorted(findings, key=lambda finding: (_STATES.index(finding.label), finding.server)))


def _detail(daemon: DaemonStatus) -> str:
    caught = f"the watcher has stopped {count(daemon.restarts, 'new start')}" if daemon.restarts else ""
    return "; ".join(filter(None, (daemon.detail, caught)))


def _state(daemon: DaemonStatus) -> str:
    if daemon.state is State.STOPPED and daemon.halted:
        return "Halted:" if daemon.held else "Halted, watched:" if daemon.watched else "Halted, can restart:"
    if daemon.spared:
        return "Spared:"
    return "Excused:" if daemon.excused else f"{daemon.state.capitalize()}:"


def halt_lines(halts: Sequence[Halt]) -> Iterator[Line]:
    """Who made each halt, when and why. The highest comes last."""
    ordered = sorted(halts, key=lambda halt: (halt.level, halt.started_at))
    if len(ordered) > _NEWEST:
        yield Line(f"{len(ordered) - _NEWEST} lower or earlier halts (see --json)")
    for halt in ordered[-_NEWEST:]:
        yield Line(
            f"{halt.level.title.capitalize()}: {subject(halt.level, halt.assets, halt.only)}", Tone.STRONG
        )
        yield Line(f"  by {halt.actor or 'someone unknown'}" + (f": {halt.reason}" if halt.reason else ""))
        yield Line(f"  at {halt.started_at or 'an unknown time'}")
        yield Line(f"  id {halt.id}")


def _verdict(status: FleetStatus) -> Iterator[Line]:
    halted = " and ".join(subject(*scope) for scope in _scopes(status))
    wrong = [daemon.server for daemon in status.daemons if not daemon.ok]
    wrong += [step.server or target(step) for step in status.problems if not step.ok]
    unfinished = [step.server or target(step) for step in status.unfinished if not step.ok]
    unseen = names(sorted(d.server for d in status.daemons if d.state is State.UNKNOWN and not d.excused), 6)
    if status.success and unseen and not halted:
        yield Line(f"NO HALT SEEN; UNKNOWN: {unseen}", Tone.WARN)
    elif status.success:
        sets = {(d.server, d.name.rpartition("/")[0]) for d in status.daemons}
        down = (
            d
            for d in status.daemons
            if d.halted and d.state is State.STOPPED and (d.server, d.name) not in sets
        )
        holds = hold_tally((daemon.held, daemon.watched) for daemon in down)
        yield Line(f"HALTED: {halted}{holds}" if halted else "NO HALT", Tone.GOOD)
    if unfinished:
        yield Line(f"RESUME INCOMPLETE: {names(sorted(unfinished), limit=6)}", Tone.BAD)
    if wrong:
        label = "HALT INCOMPLETE" if halted else "STATUS INCOMPLETE"
        yield Line(f"{label}: {names(sorted(wrong), limit=6)}", Tone.BAD)


def _scopes(status: FleetStatus) -> list[tuple[Level, tuple[str, ...], tuple[str, ...]]]:
    """The fewest halts, as (level, assets, only), that stop what the active ones do and no more."""
    scopes = []
    everywhere = max((halt.level for halt in status.halts if not halt.only), default=Level.NONE)
    for only in dict.fromkeys(halt.only for halt in status.halts):
        halts = [halt for halt in status.halts if halt.only == only]
        level = max(halt.level for halt in halts)
        assets = (
            tuple(dict.fromkeys(a for halt in halts for a in halt.assets)) if level is Level.ASSET else ()
        )
        if not only or level > everywhere or everywhere is Level.ASSET:
            # A record that could not be read names no asset, and its gates refuse them all.
            scopes.append((Level.TRADING if level is Level.ASSET and not assets else level, assets, only))
    return scopes or ([(status.active_level, status.assets, ())] if status.active_level else [])


def _advice(status: FleetStatus, only: Sequence[str]) -> list[list[str]]:
    verified = all(daemon.ok for daemon in status.daemons) and all(step.ok for step in status.problems)
    if status.active_level and not verified:
        return [halt_words(*scope) for scope in _scopes(status)]
    if all(step.ok for step in status.unfinished):
        return []
    # A plain resume would also release the halts that are meant to stay.
    keep = ["--to", status.active_level.word] if status.active_level else []
    return [["resume", *keep, *repeated("--only", only)]]


def readiness_lines(document: Mapping[str, Any]) -> list[Line]:
    """From the `serve` and `last_drill` keys of `status --json`."""
    drill = document["last_drill"]
    drilled = f"Last drill passed {_ago(drill['age'])}" if drill else "No drill has passed here"
    return [_armed(document["serve"]), Line(drilled)]


def _armed(serve: Mapping[str, Any]) -> Line:
    if serve["state"] in _UNARMED:
        return _UNARMED[serve["state"]]
    tally = f"{serve['servers_armed']} of {count(serve['servers'], 'server')}"
    if not serve["unarmed"]:
        return Line(f"Armed: {tally}")
    return Line(f"Armed: only {tally}, not {names(serve['unarmed'], limit=6)}", Tone.WARN)


def _ago(age: float) -> str:
    return next((f"{count(int(age // size), unit)} ago" for unit, size in _UNITS if age >= size), "just now")
