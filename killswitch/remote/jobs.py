"""The jobs of a halt, a resume and a survey: quoted data, then calls into the shell files.

A job numbers its targets from 0 in the order given, and its events name them by number.
"""

import functools
import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from killswitch.inventory import Timing
from killswitch.model import Halt, Kind, Level, Role
from killswitch.remote.script import AHEAD, STANDBY, Job, assign, quote
from killswitch.remote.site import (
    Numbered,
    Site,
    define,
    extra_time,
    hundredths,
    ids_of,
    lane_groups,
    lanes_of,
    limit_of,
    locate,
    patience_of,
    stages_of,
)
from killswitch.remote.state import Fact
from killswitch.remote.targets import CLASSES, Target, owner

_LIBRARIES = (
    "users",
    "targets",
    "clients",
    "scan",
    "signs",
    "members",
    "containers",
    "store",
    "turns",
    "restarters",
    "watcher",
    "survey",
)
_BASE = (*(f"lib/{name}.sh" for name in _LIBRARIES), "lib/scan.awk", "lib/signs.awk", "lib/parents.awk")
_START_ORDER = (Role.SERVICE, Role.AGENT, Role.TRADING, Role.PROTECTED)
_SLACK = 1.0
_LOOP_LIMIT = 65.0
"""How long a resume waits for a restart loop to wake from its sleep."""


@dataclass(frozen=True, slots=True)
class Undo:
    """What the notes on one target add up to."""

    target: Target
    files: tuple[str, ...]
    running: bool
    facts: tuple[Fact, ...] = ()
    forget: bool = False


def halt_job(
    site: Site,
    halt: Halt,
    record: str,
    targets: Sequence[Target],
    spare: Collection[str],
    ask: Iterable[str],
    now: bool | str = False,
) -> Job:
    """Stop `targets`, but leave those named in `spare` running if their gate reads the record.

    It ends by listing the records there, and which of the ids in `ask` are released. With `now`, no daemon
    has a grace. As text, that is a blank which the exported script fills in.
    """
    job = _halt_job(site, halt.level, tuple(targets), frozenset(spare))
    who = assign(ks_halt=halt.id, ks_level=int(halt.level), ks_owner=owner(halt.inventory), ks_record=record)
    who += f" {assign(ks_hurry=now or '')}"
    return replace(job, body=f"{who}\n{job.body}\nks_survey_records {' '.join(map(quote, ask))}")


@functools.lru_cache(maxsize=1024)
def _halt_job(site: Site, level: Level, targets: tuple[Target, ...], spare: frozenset[str]) -> Job:
    """What does not change from one halt to the next, nor between servers that run the same daemons."""
    numbered = list(enumerate(targets))
    spared = {n for n, target in numbered if target.kind is Kind.DAEMON and target.name in spare}
    # A gated daemon may come back with a gate that works, so that is left to serve.
    triggers = {n: "" if n in spared else _trigger(site, target) for n, target in numbered}
    extra = {
        n: assign(spec=target.to_note(level), spare=_flag(n in spared), trigger=triggers[n])
        for n, target in numbered
    }
    stages = stages_of(numbered, lambda target: (target.last,))
    watched = lane_groups([(n, target) for n, target in numbered if triggers[n]])
    setup = "\n".join(
        [
            define(site, targets, extra, level, spared),
            f"ks_locate_protected() {{ {locate(site, targets) or ':'}; }}",
            assign(ks_watch_lanes=" ".join(ids_of(lane).replace(" ", ",") for lane in watched)),
        ]
    )
    if watched:
        setup = f'{assign(ks_setup=setup)}\neval "$ks_setup"'
    first = (one.key for stage in stages[:1] for n, one in stage if n not in spared)
    lines = [
        assign(ks_dir=site.dir, ks_limit=limit_of(site, targets)),
        f"if ks_begin {_digest(site)} {quote(' '.join(first))}; then",
        setup,
        f"ks_claim_all {' '.join(str(n) for n, _ in numbered if n not in spared)}",
        "ks_locate_protected" if stages else "",
        *(f"ks_stage {lanes_of(stage, alone=spared)}" for stage in stages),
        "ks_report_record",
        *(f"ks_lock {n}" for n in _env_files(numbered)),
        "ks_finish",
        "fi",
        "ks_end_turn",
    ]
    needs = ("driver.sh", *["lib/gated.sh"] * bool(spared), *["lib/watch.awk"] * bool(watched))
    body = "\n".join(filter(None, lines))
    timeout = _time_for(site.timing, stages)
    return Job(body, _needs(site, targets, needs), timeout, True, extra_time(targets), fixed=body)


@functools.lru_cache(maxsize=1024)
def look_jobs(site: Site) -> tuple[Job, Job] | None:
    """The job that says whether the look-ahead is `stale`, and the look. None if no daemon could go first."""
    targets = [
        one
        for one in site.daemons
        if one.role is not Role.PROTECTED and "ahead" in CLASSES[one.manager].verbs
    ]
    if not targets:
        return None
    lines = [locate(site, targets), f"ks_look_ahead {_digest(site)} {lanes_of(list(enumerate(targets)))}"]
    timeout = site.timing.deadline + extra_time(targets)
    look = _job(site, targets, {}, lines, ("driver.sh", AHEAD), timeout)
    return Job(f"ks_check_ahead {_digest(site)}", look.needs, timeout), replace(look, fixed=look.body)


def _digest(site: Site) -> str:
    return hashlib.sha256(ascii(site).encode()).hexdigest()[:16]


def _trigger(site: Site, target: Target) -> str:
    wanted = target.fields.get("watch") or (site.watch and not target.fields.get("unwatched"))
    return CLASSES[target.manager].trigger(target.fields) if wanted and target.kind is Kind.DAEMON else ""


def completion_job(site: Site, halt: Halt, results: str, earlier: Sequence[str]) -> Job:
    """Store how the controller's own steps ended, and put the halt in the place of its `earlier` tries."""
    why = {"version": 1, "actor": halt.actor, "reason": f"tried again as {halt.id}", "at": halt.started_at}
    who = assign(ks_dir=site.dir, ks_halt=halt.id, ks_level=int(halt.level), ks_owner=owner(halt.inventory))
    body = f"{who}\nks_complete {' '.join(map(quote, (results, json.dumps(why), *earlier)))}"
    return Job(body, ("lib/store.sh", "lib/turns.sh", "lib/completion.sh"), site.timing.deadline)


def release_job(
    site: Site,
    inventory_name: str,
    ids: Sequence[str],
    release: str,
    undos: Sequence[Undo],
    skip_missed: bool = False,
) -> Job:
    """Release `ids`, noting `release` as who and why, and undo in the reverse of a halt's order."""
    targets = [undo.target for undo in undos]
    numbered = list(enumerate(targets))
    extra = {
        n: assign(notes=" ".join(undo.files), wanted=_flag(undo.running), forget=_flag(undo.forget), spare="")
        + f" {assign(spec=undo.target.to_note(Level.ALL))}"
        for n, undo in enumerate(undos)
    }
    stages = stages_of(numbered, lambda target: (not target.last, _START_ORDER.index(target.role)))
    start_limit = max(site.timing.deadline / 2, 1.0) + extra_time(targets)
    looped = sum(any(fact[0] == "parent" for n, _ in stage for fact in undos[n].facts) for stage in stages)
    lines = [
        assign(ks_loop_limit=hundredths(_LOOP_LIMIT), ks_skip_missed=_flag(skip_missed)),
        assign(ks_releasing=" ".join(ids), ks_release=release, ks_owner=owner(inventory_name)),
        assign(ks_start_limit=hundredths(start_limit), ks_stay_up=hundredths(site.timing.stay_up)),
        *(_facts(n, undo.facts) for n, undo in enumerate(undos)),
        "if ks_begin_release; then",
        *(f"ks_unlock {n}" for n in _env_files(numbered)),
        "ks_remove_records",
        locate(site, targets) if stages else "",
        *(f"ks_lanes ks_release_lane {lanes_of(stage)}" for stage in stages),
        "fi",
        "ks_end_turn",
    ]
    starting = len(stages) * (start_limit + 2 * site.timing.stay_up + _SLACK) + _LOOP_LIMIT * looped
    return _job(site, targets, extra, lines, ("driver.sh", "lib/release.sh"), site.timing.deadline + starting)


def survey_job(
    site: Site, targets: Sequence[Target], gated: Collection[str], ask: Iterable[str], *, quick: bool = False
) -> Job:
    """Read the state folder and the state of `targets`, with the evidence of those in `gated`.

    A `quick` one takes the word of a watcher or of a firm hold, and looks no further.
    """
    lane = "ks_enforce_lane" if quick else "ks_survey_lane"
    numbered = list(enumerate(targets))
    extra = {n: assign(spare=_flag(target.name in gated)) for n, target in numbered}
    stages = stages_of(numbered, lambda target: ())
    lines = [
        f"ks_survey_records {' '.join(map(quote, ask))}",
        "ks_survey_notes",
        "ks_emit listed",
        *(f"{locate(site, targets)}\nks_lanes {lane} {lanes_of(stage)}" for stage in stages),
        *(f"ks_survey_lock {n}" for n in _env_files(numbered)),
    ]
    return _job(site, targets, extra, lines, ("lib/gated.sh",), site.timing.deadline)


def notes_job(site: Site, ask: Iterable[str]) -> Job:
    """Read the state folder for a resume. The notes of a halt still at work would be incomplete."""
    survey = survey_job(site, (), (), ask)
    wait = f"ks_await_halts {hundredths(site.timing.deadline / 2)} || ks_emit busy"
    return replace(survey, body=f"{assign(ks_dir=site.dir)}\nks_survey_clock\n{wait}\n{survey.body}")


def preload(site: Site) -> tuple[str, ...]:
    """The shell files that any halt on this server could need."""
    managers = (file for daemon in site.daemons for file in _files(daemon))
    return tuple(
        dict.fromkeys(
            [
                *_BASE,
                "driver.sh",
                "lib/watch.awk",
                "lib/gated.sh",
                "lib/envfile.sh",
                "lib/completion.sh",
                STANDBY,
                AHEAD,
                *managers,
            ]
        )
    )


def rehearsal_job(site: Site, targets: Sequence[Target], gated: Collection[str]) -> Job:
    """Find out whether a halt of `targets` would work, and change nothing. Protected ones are only seen."""
    numbered = list(enumerate(targets))
    extra = {n: assign(spare=_flag(one.name in gated), trigger=_trigger(site, one)) for n, one in numbered}
    stages = stages_of(numbered, lambda target: ())
    lines = [
        "ks_rehearse_folder\nks_survey_records\nks_survey_notes\nks_emit listed",
        *(f"{locate(site, targets)}\nks_lanes ks_rehearse_lane {lanes_of(stage)}" for stage in stages),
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
    # A resume undoes each member by its own note.
    setup = define(site, targets, extra, None if "lib/release.sh" in needs else Level.NONE)
    body = "\n".join([setup, *filter(None, lines)])
    return Job(body, _needs(site, targets, needs), timeout, extra=extra_time(targets))


def _needs(site: Site, targets: Sequence[Target], own: Iterable[str]) -> tuple[str, ...]:
    protected = (daemon for daemon in site.daemons if daemon.role is Role.PROTECTED)
    files = (file for target in (*targets, *protected) for file in _files(target))
    return tuple(dict.fromkeys([*_BASE, *own, *files]))


def _facts(number: int, facts: Iterable[Fact]) -> str:
    calls = "".join(f'"$1" {" ".join(map(quote, fact))}\n' for fact in facts)
    return f"ks_facts_{number}() {{\n{calls}:\n}}"


def _env_files(numbered: Numbered) -> list[int]:
    return [n for n, target in numbered if target.kind is Kind.ENV_FILE]


def _files(target: Target) -> tuple[str, ...]:
    if target.kind is Kind.ENV_FILE:
        return ("lib/envfile.sh",)
    return (*CLASSES[target.manager].needs, f"managers/{target.manager}.sh")


def _time_for(timing: Timing, stages: Sequence[Numbered]) -> float:
    """The deadline, stretched if the graces need more."""
    graces = [max(target.grace for _, target in stage) for stage in stages]
    patience = patience_of(timing, max(graces, default=0.0))
    needed = sum(grace + patience + timing.settle for grace in graces)
    # Clean-up commands of the usual length fit into the time that is left free below.
    cleanups = (target.fields.get("cleanup", "") for stage in stages for _, target in stage)
    needed += 2 * max((int(text) / 100 for text in cleanups if text.isdecimal()), default=0.0)
    # Some time stays free for the login, however long the grace.
    return max(timing.deadline, needed + min(timing.deadline / 2, 4 * _SLACK))


def _flag(value: bool) -> str:
    return "1" if value else ""
