"""The jobs of a halt, a resume and a survey: quoted data, then calls into the shell files.

A job numbers its targets from 0 in the order given, and its events name them by number.
"""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from killswitch.inventory import EnvFile, Inventory, Server, Timing
from killswitch.model import Halt, Kind, Level, Role
from killswitch.remote.script import STANDBY, Job, assign, quote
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
_LEAST_PATIENCE = 1.0
_SLACK = 1.0
_LOOP_LIMIT = 65.0
"""How long a resume waits for a restart loop to wake from its sleep."""

Numbered = Sequence[tuple[int, Target]]


@dataclass(frozen=True, slots=True)
class Site:
    """What every job on one server needs to know."""

    dir: str
    timing: Timing
    daemons: tuple[Target, ...]
    """All that the inventory puts there, because a process belongs to its nearest match."""
    env_files: tuple[str, ...] = ()
    watch: bool = True

    @classmethod
    def of(
        cls, inventory: Inventory, server: Server, daemons: Iterable[Target], env_files: Iterable[EnvFile]
    ) -> "Site":
        """For a server that has these daemons and env files."""
        return cls(
            server.dir,
            inventory.timing,
            tuple(daemons),
            tuple(file.path for file in env_files),
            inventory.watch,
        )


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
    stages = _stages(numbered, lambda target: (target.last,))
    watched = _lane_groups([(n, target) for n, target in numbered if triggers[n]])
    setup = "\n".join(
        [
            _setup(site, targets, extra, level, spared),
            f"ks_locate_protected() {{ {_locate(site, targets) or ':'}; }}",
            assign(ks_watch_lanes=" ".join(_ids(lane).replace(" ", ",") for lane in watched)),
        ]
    )
    acts = [
        "ks_locate_protected" if stages else "",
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
    if watched:
        setup = f'{assign(ks_setup=setup)}\neval "$ks_setup"'
    needs = ("driver.sh", *["lib/gated.sh"] * bool(spared), *["lib/watch.awk"] * bool(watched))
    body = "\n".join([setup, *filter(None, lines)])
    return Job(body, _needs(site, targets, needs), _time_for(site.timing, stages), urgent=True)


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
    stages = _stages(numbered, lambda target: (not target.last, _START_ORDER.index(target.role)))
    start_limit = max(site.timing.deadline / 2, 1.0)
    looped = sum(any(fact[0] == "parent" for n, _ in stage for fact in undos[n].facts) for stage in stages)
    lines = [
        assign(ks_loop_limit=_hundredths(_LOOP_LIMIT), ks_skip_missed=_flag(skip_missed)),
        assign(ks_releasing=" ".join(ids), ks_release=release, ks_owner=owner(inventory_name)),
        assign(ks_start_limit=_hundredths(start_limit), ks_stay_up=_hundredths(site.timing.stay_up)),
        *(_facts(n, undo.facts) for n, undo in enumerate(undos)),
        "if ks_begin_release; then",
        *(f"ks_unlock {n}" for n in _env_files(numbered)),
        "ks_remove_records",
        _locate(site, targets) if stages else "",
        *(f"ks_lanes ks_release_lane {_lanes(stage)}" for stage in stages),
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
    stages = _stages(numbered, lambda target: ())
    lines = [
        f"ks_survey_records {' '.join(map(quote, ask))}",
        "ks_survey_notes",
        "ks_emit listed",
        *(f"{_locate(site, targets)}\nks_lanes {lane} {_lanes(stage)}" for stage in stages),
        *(f"ks_survey_lock {n}" for n in _env_files(numbered)),
    ]
    return _job(site, targets, extra, lines, ("lib/gated.sh",), site.timing.deadline)


def notes_job(site: Site, ask: Iterable[str]) -> Job:
    """Read the state folder for a resume. The notes of a halt still at work would be incomplete."""
    survey = survey_job(site, (), (), ask)
    wait = f"ks_await_halts {_hundredths(site.timing.deadline / 2)} || ks_emit busy"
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
                *managers,
            ]
        )
    )


def rehearsal_job(site: Site, targets: Sequence[Target], gated: Collection[str]) -> Job:
    """Find out whether a halt of `targets` would work, and change nothing. Protected ones are only seen."""
    numbered = list(enumerate(targets))
    extra = {n: assign(spare=_flag(one.name in gated), trigger=_trigger(site, one)) for n, one in numbered}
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
    # A resume undoes each member by its own note.
    setup = _setup(site, targets, extra, None if "lib/release.sh" in needs else Level.NONE)
    return Job("\n".join([setup, *filter(None, lines)]), _needs(site, targets, needs), timeout)


def _needs(site: Site, targets: Sequence[Target], own: Iterable[str]) -> tuple[str, ...]:
    protected = (daemon for daemon in site.daemons if daemon.role is Role.PROTECTED)
    files = (file for target in (*targets, *protected) for file in _files(target))
    return tuple(dict.fromkeys([*_BASE, *own, *files]))


def _setup(
    site: Site,
    targets: Sequence[Target],
    extra: dict[int, str],
    level: Level | None,
    spared: Collection[int] = (),
) -> str:
    """The job's data. With no level, only protected sets are searched for members."""
    everyone = _everyone(site, targets)
    daemons = [(n, target) for n, target in everyone if target.kind is Kind.DAEMON]
    longest = max((target.grace for target in targets), default=0.0)
    header = assign(
        ks_dir=site.dir,
        ks_daemons=_ids(daemons),
        ks_protected=_ids([(n, target) for n, target in daemons if target.role is Role.PROTECTED]),
        ks_covered=_ids([(n, one) for n, one in daemons if n < len(targets) and n not in spared]),
        ks_env_files="\n".join(site.env_files),
        ks_settle=_hundredths(site.timing.settle),
        ks_patience=_hundredths(_patience(site.timing, longest)),
        ks_limit=max(1, min(round(site.timing.deadline / 3), 20)),
    )
    scopes = list(dict.fromkeys(_scope(target) for _, target in daemons if CLASSES[target.manager].named_by))
    definitions = [_declare_names(number, scope, site) for number, scope in enumerate(scopes)]
    for n, target in everyone:
        words = [extra.get(n, "spare=''")]
        if target.kind is Kind.DAEMON:
            protected = level is None and target.role is Role.PROTECTED
            words += _daemon_words(target, scopes, Level.NONE if protected else level)
        definitions.append(_define(n, target, words))
    return "\n".join([header, f"ks_declare {_ids(everyone)}", *definitions])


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
        if target.role is Role.PROTECTED and CLASSES[target.manager].names_processes
    ]
    return f"ks_locate {_lanes(protected)}" if protected else ""


def _define(number: int, target: Target, words: Iterable[str]) -> str:
    # A note may be older than some of its manager's fields.
    known = dataclasses.fields(CLASSES[target.manager]) if target.kind is Kind.DAEMON else ()
    fields = {**{field.name: "" for field in known}, **target.fields}
    own = assign(**{f"m_{name}": value for name, value in fields.items() if name != "source"})
    common = assign(name=target.name, key=target.key, manager=target.manager, grace=_hundredths(target.grace))
    return f"ks_target_{number}() {{ {common} {own} {' '.join(words)}; }}"


def _daemon_words(target: Target, scopes: Sequence[tuple[str, ...]], level: Level | None) -> Iterator[str]:
    """With a level, also what lib/members.sh needs to make a daemon of each member."""
    manager = CLASSES[target.manager]
    yield assign(role=target.role.value, verbs=" ".join(manager.verbs))
    if manager.whole_user:
        yield "whole_user=u"
    if manager.named_by:
        number = scopes.index(_scope(target))
        yield f"declared=$ks_declared_{number} declared_sets=$ks_declared_sets_{number}"
    if manager.has_members and level is not None and not target.fields.get("parent"):
        member, identity = target.member()
        spec = member.to_note(level) if level else "-"
        yield assign(member_field=f"m_{manager.named_by}", member_identity=identity, member_spec=spec)


def _scope(target: Target) -> tuple[str, ...]:
    return (target.manager, *(target.fields.get(name, "") for name in CLASSES[target.manager].scope))


def _declare_names(number: int, scope: tuple[str, ...], site: Site) -> str:
    """What the inventory names in one scope of a manager: the single daemons, and the sets."""
    there = [daemon.fields for daemon in site.daemons if _scope(daemon) == scope]
    field = CLASSES[scope[0]].named_by
    names = {
        f"ks_declared_{number}": " ".join(fields[field] for fields in there if not fields.get("set")),
        f"ks_declared_sets_{number}": " ".join(fields[field] for fields in there if fields.get("set")),
    }
    return assign(**names)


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
    return " ".join(quote(_ids(lane)) for lane in _lane_groups(daemons, alone))


def _lane_groups(daemons: Numbered, alone: Collection[int] = ()) -> list[Numbered]:
    lanes: dict[tuple[bool, object], list[tuple[int, Target]]] = {}
    for n, target in daemons:
        shared = CLASSES[target.manager].shares_lane and n not in alone
        lane = (not shared or target.manager != "process", _scope(target) if shared else n)
        lanes.setdefault(lane, []).append((n, target))
    return [lanes[lane] for lane in sorted(lanes, key=lambda lane: lane[0])]


def _env_files(numbered: Numbered) -> list[int]:
    return [n for n, target in numbered if target.kind is Kind.ENV_FILE]


def _files(target: Target) -> tuple[str, ...]:
    if target.kind is Kind.ENV_FILE:
        return ("lib/envfile.sh",)
    return (*CLASSES[target.manager].needs, f"managers/{target.manager}.sh")


def _patience(timing: Timing, grace: float) -> float:
    """How long a killed daemon has to go, before its step fails."""
    return min(max((timing.deadline - grace - timing.settle) / 3, _LEAST_PATIENCE), 5.0)


def _time_for(timing: Timing, stages: Sequence[Numbered]) -> float:
    """The deadline, stretched if the graces need more."""
    graces = [max(target.grace for _, target in stage) for stage in stages]
    patience = _patience(timing, max(graces, default=0.0))
    needed = sum(grace + patience + timing.settle for grace in graces)
    # Clean-up commands of the usual length fit into the time that is left free below.
    cleanups = (target.fields.get("cleanup", "") for stage in stages for _, target in stage)
    needed += 2 * max((int(text) / 100 for text in cleanups if text.isdecimal()), default=0.0)
    # Some time stays free for the login, however long the grace.
    return max(timing.deadline, needed + min(timing.deadline / 2, 4 * _SLACK))


def _ids(numbered: Numbered) -> str:
    return " ".join(str(n) for n, _ in numbered)


def _hundredths(duration: float) -> int:
    return round(duration * 100)


def _flag(value: bool) -> str:
    return "1" if value else ""
