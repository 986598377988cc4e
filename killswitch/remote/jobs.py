"""The jobs of a halt, a resume and a survey: quoted data, then calls into the shell files.

A job numbers its targets from 0 in the order given, and its events name them by number.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from killswitch.inventory import Timing
from killswitch.model import Halt, Kind, Level, Role
from killswitch.remote.script import STANDBY, Job, assign, quote
from killswitch.remote.state import Fact
from killswitch.remote.targets import Target, owner

_BASE = (
    *(f"lib/{name}.sh" for name in ("users", "targets", "scan", "store", "turns", "survey")),
    "lib/scan.awk",
)
_SHARED_LANES = {"process": "", "systemd": "user", "supervisor": "config"}
"""Managers whose verbs take many daemons at once, and the field that those have in common.

With the others, each daemon has its own lane.
"""
_MANAGER_NEEDS = {
    **dict.fromkeys(("supervisor", "launchd", "docker", "kubernetes"), ("lib/clients.sh",)),
    "pm2": ("lib/clients.sh", "lib/pm2.js"),
}
_START_ORDER = (Role.SERVICE, Role.AGENT, Role.TRADING, Role.PROTECTED)
_LEAST_PATIENCE = 1.0
_SLACK = 1.0

Numbered = Sequence[tuple[int, Target]]


@dataclass(frozen=True, slots=True)
class Site:
    """What every job on one server needs to know."""

    dir: str
    timing: Timing
    daemons: tuple[Target, ...]
    """All that the inventory puts there, because a process belongs to its nearest match."""


@dataclass(frozen=True, slots=True)
class Undo:
    """What the notes on one target add up to."""

    target: Target
    files: tuple[str, ...]
    running: bool
    facts: tuple[Fact, ...] = ()
    forget: bool = False


def halt_job(
    site: Site, halt: Halt, record: str, targets: Sequence[Target], spare: Collection[str], ask: Iterable[str]
) -> Job:
    """Stop `targets`, but leave those named in `spare` running if their gate reads the record.

    It ends by listing the records there, and which of the ids in `ask` are released.
    """
    job = _halt_job(site, halt.level, tuple(targets), frozenset(spare))
    who = assign(ks_halt=halt.id, ks_level=int(halt.level), ks_owner=owner(halt.inventory), ks_record=record)
    return replace(job, body=f"{who}\n{job.body}\nks_survey_records {' '.join(map(quote, ask))}")


@functools.lru_cache(maxsize=1024)
def _halt_job(site: Site, level: Level, targets: tuple[Target, ...], spare: frozenset[str]) -> Job:
    """What does not change from one halt to the next, nor between servers that run the same daemons."""
    numbered = list(enumerate(targets))
    spared = {n for n, target in numbered if target.kind is Kind.DAEMON and target.name in spare}
    extra = {n: assign(spec=target.to_note(level), spare=_flag(n in spared)) for n, target in numbered}
    stages = _stages(numbered, lambda target: (target.last,))
    acts = [
        _locate(site, targets) if stages else "",
        *(f"ks_stage {_lanes(stage, alone=spared)}" for stage in stages),
        "ks_report_record",
        *(f"ks_lock {n}" for n in _env_files(numbered)),
        "ks_finish",
    ]
    lines = [
        f"if ks_begin {' '.join(str(n) for n, _ in numbered if n not in spared)}; then",
        *acts,
        "fi",
        "ks_end_turn",
    ]
    needs = ("driver.sh", "lib/gated.sh") if spared else ("driver.sh",)
    return replace(_job(site, targets, extra, lines, needs, _time_for(site.timing, stages)), urgent=True)


def release_job(
    site: Site, inventory_name: str, ids: Sequence[str], release: str, undos: Sequence[Undo]
) -> Job:
    """Release `ids`, noting `release` as who and why, and undo in the reverse of a halt's order."""
    targets = [undo.target for undo in undos]
    numbered = list(enumerate(targets))
    extra = {
        n: assign(notes=" ".join(undo.files), wanted=_flag(undo.running), forget=_flag(undo.forget), spare="")
        + f" {assign(spec=undo.target.to_note(Level.ALL))}"
        for n, undo in enumerate(undos)
    }
    stages = _stages(numbered, lambda target: (not target.last, _START_ORDER.index(target.role)))
    start_limit = max(site.timing.deadline / 2, 1.0)
    lines = [
        assign(ks_releasing=" ".join(ids), ks_release=release, ks_owner=owner(inventory_name)),
        assign(ks_start_limit=_hundredths(start_limit)),
        *(_facts(n, undo.facts) for n, undo in enumerate(undos)),
        "if ks_begin_release; then",
        *(f"ks_unlock {n}" for n in _env_files(numbered)),
        "ks_remove_records",
        _locate(site, targets) if stages else "",
        *(f"ks_lanes ks_release_lane {_lanes(stage)}" for stage in stages),
        "fi",
        "ks_end_turn",
    ]
    starting = len(stages) * (start_limit + site.timing.settle + _SLACK)
    return _job(site, targets, extra, lines, ("driver.sh", "lib/release.sh"), site.timing.deadline + starting)


def survey_job(site: Site, targets: Sequence[Target], gated: Collection[str], ask: Iterable[str]) -> Job:
    """Read the state folder and the state of `targets`, with the evidence of those in `gated`."""
    numbered = list(enumerate(targets))
    extra = {n: assign(spare=_flag(target.name in gated)) for n, target in numbered}
    stages = _stages(numbered, lambda target: ())
    lines = [
        f"ks_survey_records {' '.join(map(quote, ask))}",
        "ks_survey_notes",
        "ks_emit listed",
        *(f"{_locate(site, targets)}\nks_lanes ks_survey_lane {_lanes(stage)}" for stage in stages),
        *(f"ks_survey_lock {n}" for n in _env_files(numbered)),
    ]
    return _job(site, targets, extra, lines, ("lib/gated.sh",), site.timing.deadline)


def notes_job(site: Site, ask: Iterable[str]) -> Job:
    """Read the state folder for a resume. The notes of a halt still at work would be incomplete."""
    survey = survey_job(site, (), (), ask)
    wait = f"ks_await_halts {_hundredths(site.timing.deadline / 2)} || ks_emit busy"
    return replace(survey, body=f"{assign(ks_dir=site.dir)}\n{wait}\n{survey.body}")


def preload(site: Site) -> tuple[str, ...]:
    """The shell files that any halt on this server could need."""
    managers = (file for daemon in site.daemons for file in _files(daemon))
    return tuple(dict.fromkeys([*_BASE, "driver.sh", "lib/gated.sh", "lib/envfile.sh", STANDBY, *managers]))


def rehearsal_job(site: Site, targets: Sequence[Target], gated: Collection[str]) -> Job:
    """Find out whether a halt of `targets` would work, and change nothing. Protected ones are only seen."""
    numbered = list(enumerate(targets))
    extra = {n: assign(spare=_flag(target.name in gated)) for n, target in numbered}
    stages = _stages(numbered, lambda target: ())
    lines = [
        "ks_rehearse_folder\nks_survey_records\nks_survey_notes\nks_emit listed",
        *(f"{_locate(site, targets)}\nks_lanes ks_rehearse_lane {_lanes(stage)}" for stage in stages),
        *(f"ks_rehearse_lock {n}" for n in _env_files(numbered)),
    ]
    needs = ("lib/gated.sh", "lib/rehearse.sh", "lib/rehearse_managers.sh")
    return _job(site, targets, extra, lines, needs, site.timing.deadline)


def history_job(site: Site, halt_id: str) -> Job:
    """Read what the server has kept of one halt, or with "" of all."""
    body = f"{assign(ks_dir=site.dir)}\nks_survey_history {quote(halt_id)}"
    return Job(body, ("lib/survey.sh",), site.timing.deadline)


def _job(
    site: Site,
    targets: Sequence[Target],
    extra: dict[int, str],
    lines: Iterable[str],
    needs: tuple[str, ...],
    timeout: float,
) -> Job:
    everyone = _everyone(site, targets)
    daemons = [(n, target) for n, target in everyone if target.kind is Kind.DAEMON]
    longest = max((target.grace for target in targets), default=0.0)
    header = assign(
        ks_dir=site.dir,
        ks_daemons=_ids(daemons),
        ks_protected=_ids([(n, target) for n, target in daemons if target.role is Role.PROTECTED]),
        ks_settle=_hundredths(site.timing.settle),
        ks_patience=_hundredths(_patience(site.timing, longest)),
        ks_limit=max(1, min(round(site.timing.deadline / 3), 20)),
    )
    definitions = [_define(n, target, extra.get(n, "spare=''")) for n, target in everyone]
    asked = [target for n, target in everyone if n < len(targets) or target.role is Role.PROTECTED]
    files = [file for target in asked for file in _files(target)]
    body = "\n".join(filter(None, [header, f"ks_declare {_ids(everyone)}", *definitions, *lines]))
    return Job(body, tuple(dict.fromkeys([*_BASE, *needs, *files])), timeout)


def _everyone(site: Site, targets: Sequence[Target]) -> Numbered:
    """The targets, then the server's other daemons that could own a process."""
    keys = {target.key for target in targets}
    others = [
        daemon
        for daemon in site.daemons
        if daemon.key not in keys and (daemon.role is Role.PROTECTED or daemon.fields.get("match"))
    ]
    return list(enumerate([*targets, *others]))


def _locate(site: Site, targets: Sequence[Target]) -> str:
    protected = [
        (n, target)
        for n, target in _everyone(site, targets)
        if target.role is Role.PROTECTED and target.manager not in ("process", "command", "kubernetes")
    ]
    return f"ks_locate {_lanes(protected)}" if protected else ""


def _define(number: int, target: Target, extra: str) -> str:
    fields = {f"m_{name}": value for name, value in target.fields.items() if name != "source"}
    common = assign(name=target.name, key=target.key, manager=target.manager, grace=_hundredths(target.grace))
    return f"ks_target_{number}() {{ {common} {assign(**fields)} {extra}; }}"


def _facts(number: int, facts: Iterable[Fact]) -> str:
    calls = "".join(f'"$1" {" ".join(map(quote, fact))}\n' for fact in facts)
    return f"ks_facts_{number}() {{\n{calls}:\n}}"


def _stages(numbered: Numbered, order: Callable[[Target], tuple[int, ...]]) -> list[Numbered]:
    daemons = sorted(
        (pair for pair in numbered if pair[1].kind is Kind.DAEMON), key=lambda pair: order(pair[1])
    )
    return [list(stage) for _, stage in itertools.groupby(daemons, key=lambda pair: order(pair[1]))]


def _lanes(daemons: Numbered, alone: Collection[int] = ()) -> str:
    """Lanes as shell words. The first one starts soonest, so it goes to plain processes."""
    lanes: dict[tuple[bool, str, str | int], list[tuple[int, Target]]] = {}
    for n, target in daemons:
        shared = target.manager in _SHARED_LANES and n not in alone
        scope = target.fields.get(_SHARED_LANES.get(target.manager, ""), "")
        lane = (not shared or target.manager != "process", target.manager, scope if shared else n)
        lanes.setdefault(lane, []).append((n, target))
    return " ".join(quote(_ids(lanes[lane])) for lane in sorted(lanes, key=lambda lane: lane[0]))


def _env_files(numbered: Numbered) -> list[int]:
    return [n for n, target in numbered if target.kind is Kind.ENV_FILE]


def _files(target: Target) -> tuple[str, ...]:
    own = "lib/envfile.sh" if target.kind is Kind.ENV_FILE else f"managers/{target.manager}.sh"
    return (*_MANAGER_NEEDS.get(target.manager, ()), own)


def _patience(timing: Timing, grace: float) -> float:
    """How long a killed daemon has to go, before its step fails."""
    return min(max((timing.deadline - grace - timing.settle) / 3, _LEAST_PATIENCE), 5.0)


def _time_for(timing: Timing, stages: Sequence[Numbered]) -> float:
    """The deadline, stretched if the graces need more."""
    graces = [max(target.grace for _, target in stage) for stage in stages]
    patience = _patience(timing, max(graces, default=0.0))
    needed = sum(grace + patience + timing.settle for grace in graces)
    # Some time stays free for the login, however long the grace.
    return max(timing.deadline, needed + min(timing.deadline / 2, 4 * _SLACK))


def _ids(numbered: Numbered) -> str:
    return " ".join(str(n) for n, _ in numbered)


def _hundredths(duration: float) -> int:
    return round(duration * 100)


def _flag(value: bool) -> str:
    return "1" if value else ""
