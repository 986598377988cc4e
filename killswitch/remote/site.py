"""The data that opens a job: a server's daemons as shell, their lanes, and the driver's time limits."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from killswitch.inventory import EnvFile, Inventory, Server, Timing
from killswitch.model import Kind, Level, Role
from killswitch.remote.script import assign, quote
from killswitch.remote.targets import CLASSES, Target

_LEAST_PATIENCE = 1.0
_FEW = 10
_TIME_FOR_EACH = 0.1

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


def define(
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
        ks_daemons=ids_of(daemons),
        ks_protected=ids_of([(n, target) for n, target in daemons if target.role is Role.PROTECTED]),
        ks_covered=ids_of([(n, one) for n, one in daemons if n < len(targets) and n not in spared]),
        ks_env_files="\n".join(site.env_files),
        ks_settle=hundredths(site.timing.settle),
        ks_patience=hundredths(patience_of(site.timing, longest)),
        ks_limit=limit_of(site, targets),
    )
    scopes = list(dict.fromkeys(_scope(target) for _, target in daemons if CLASSES[target.manager].named_by))
    definitions = [_declare_names(number, scope, site) for number, scope in enumerate(scopes)]
    for n, target in everyone:
        words = [extra.get(n, "spare=''")]
        if target.kind is Kind.DAEMON:
            protected = level is None and target.role is Role.PROTECTED
            words += _daemon_words(target, scopes, Level.NONE if protected else level)
        definitions.append(_define_target(n, target, words))
    return "\n".join([header, f"ks_declare_all {ids_of(everyone)}", *definitions])


def _everyone(site: Site, targets: Sequence[Target]) -> Numbered:
    """The targets, then the server's other daemons that could own a process."""
    keys = {target.key for target in targets}
    others = [
        daemon
        for daemon in site.daemons
        if daemon.key not in keys and (daemon.role is Role.PROTECTED or daemon.fields.get("match"))
    ]
    return list(enumerate([*targets, *others]))


def locate(site: Site, targets: Sequence[Target]) -> str:
    protected = [
        (n, target)
        for n, target in _everyone(site, targets)
        if target.role is Role.PROTECTED and CLASSES[target.manager].names_processes
    ]
    return f"ks_locate {lanes_of(protected)}" if protected else ""


def _define_target(number: int, target: Target, words: Iterable[str]) -> str:
    # A note may be older than some of its manager's fields.
    known = dataclasses.fields(CLASSES[target.manager]) if target.kind is Kind.DAEMON else ()
    fields = {**{field.name: "" for field in known}, **target.fields}
    own = assign(**{f"m_{name}": value for name, value in fields.items() if name != "source"})
    common = assign(name=target.name, key=target.key, manager=target.manager, grace=hundredths(target.grace))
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


def stages_of(numbered: Numbered, order: Callable[[Target], tuple[int, ...]]) -> list[Numbered]:
    daemons = sorted(
        (pair for pair in numbered if pair[1].kind is Kind.DAEMON), key=lambda pair: order(pair[1])
    )
    return [list(stage) for _, stage in itertools.groupby(daemons, key=lambda pair: order(pair[1]))]


def lanes_of(daemons: Numbered, alone: Collection[int] = ()) -> str:
    """Lanes as shell words. The first one starts soonest, so it goes to plain processes."""
    return " ".join(quote(ids_of(lane)) for lane in lane_groups(daemons, alone))


def lane_groups(daemons: Numbered, alone: Collection[int] = ()) -> list[Numbered]:
    lanes: dict[tuple[bool, object], list[tuple[int, Target]]] = {}
    for n, target in daemons:
        shared = CLASSES[target.manager].shares_lane and n not in alone
        lane = (not shared or target.manager != "process", _scope(target) if shared else n)
        lanes.setdefault(lane, []).append((n, target))
    return [lanes[lane] for lane in sorted(lanes, key=lambda lane: lane[0])]


def limit_of(site: Site, targets: Sequence[Target]) -> int:
    """The seconds that each call to a manager has."""
    return max(1, min(round(site.timing.deadline / 3), 20)) + round(extra_time(targets) / 3)


def patience_of(timing: Timing, grace: float) -> float:
    """How long a killed daemon has to go, before its step fails."""
    return min(max((timing.deadline - grace - timing.settle) / 3, _LEAST_PATIENCE), 5.0)


def ids_of(numbered: Numbered) -> str:
    return " ".join(str(n) for n, _ in numbered)


def hundredths(duration: float) -> int:
    return round(duration * 100)


def extra_time(targets: Sequence[Target]) -> float:
    """What many targets add to each time limit."""
    return _TIME_FOR_EACH * max(len(targets) - _FEW, 0)
