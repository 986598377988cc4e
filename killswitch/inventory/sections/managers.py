"""The managers: what runs a daemon, and so how it is stopped. Each has a shell file of its name."""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from killswitch.inventory import patterns
from killswitch.inventory.errors import quoted, suggest
from killswitch.inventory.fields import NOT_EMPTY, Command, Finding, Parsed, Section, ServerPath, User

_UNITS_WITHOUT_PROCESSES = {
    "target": "list the services that it groups as daemons of their own",
    "slice": "list the services in it as daemons of their own",
    **dict.fromkeys(
        ("timer", "socket", "path"), "name the service that it starts, which stops this unit too"
    ),
    **dict.fromkeys(("mount", "automount", "swap", "device"), "name the service that uses it"),
}
_WORKLOADS = {
    spelling: kind
    for kind, short in (("deployment", "deploy"), ("statefulset", "sts"), ("cronjob", "cj"), ("job", "job"))
    for spelling in (kind, f"{kind}s", short)
}


def _operand(text: str) -> str:
    if text.startswith("-"):
        raise ValueError(f"{quoted(text)} would be read as an option; give a name with no - first")
    return text


def _single(text: str) -> str:
    if re.fullmatch(r"all|.*:\*?|/.*/", text):
        raise ValueError(f"{quoted(text)} could take in a protected daemon; declare each one by its name")
    return _operand(text)


def _unit(text: str) -> str:
    stem, dot, suffix = _operand(text).rpartition(".")
    if re.search(r"[*?\[]", text):
        raise ValueError(f"{quoted(text)} is a pattern, which can hide a missing unit; declare each unit")
    if dot and (remedy := _UNITS_WITHOUT_PROCESSES.get(suffix.lower())):
        raise ValueError(f"a .{suffix} unit has no processes of its own; {remedy}")
    unit = f"{stem}.{suffix.lower()}" if dot and suffix.lower() in ("service", "scope") else f"{text}.service"
    if unit.endswith("@.service"):
        raise ValueError(f"{quoted(text)} is a template; name an instance, as in bot@btc.service")
    if not re.fullmatch(r"[A-Za-z0-9:_.\\-][A-Za-z0-9:_.\\@-]*\.[a-z]+", unit) or len(unit) > 255:
        raise ValueError(f"{quoted(text)} is not a unit name; write it as `systemctl list-units` shows it")
    return unit


def _workload(text: str) -> str:
    kind, _, name = text.partition("/")
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", name):
        raise ValueError(f"{quoted(text)} is not a workload; write its kind and name, as in deployment/bot")
    if (known := _WORKLOADS.get(re.sub(r"\.(apps|batch)$", "", kind.lower()))) is None:
        raise ValueError(f"{quoted(kind)} cannot be stopped and held; {suggest(kind, _WORKLOADS.values())}")
    return f"{known}/{name}"


Operand = Annotated[str, Parsed(_operand)]
Pattern = Annotated[str, Parsed(patterns.vet, type="string")]


@dataclass(frozen=True, slots=True)
class Manager(Section):
    """What every manager offers the driver."""

    kind: ClassVar[str]
    """Its key in a daemon."""
    identified_by: ClassVar[tuple[str, ...]]

    def fields(self) -> dict[str, str]:
        """Every field as text for the shell, "" when unset. `match` is rewritten, and `source` is not."""
        names = [field.name for field in dataclasses.fields(self)]
        found = {name: self._text(name) for name in names}
        if "match" in found:
            found["source"] = found["match"]
            found["match"] = found["source"] and patterns.portable(found["source"])
        return found

    def identity(self) -> tuple[str, ...]:
        """The fields that say which daemon it is, as opposed to how it is handled."""
        return tuple(self._text(name) for name in self.identified_by)

    @property
    def source(self) -> str:
        """Its `match` as the inventory has it, or "" if it has none."""
        return getattr(self, "match", None) or ""

    def cautions(self) -> Iterator[Finding]:
        if self.source and not patterns.anchored(self.source):
            yield (
                "match",
                "the pattern is unanchored, so it also matches an editor or a `tail`; start it with ^",
            )

    def _text(self, name: str) -> str:
        value = getattr(self, name) or ""
        return value if isinstance(value, str) else " ".join(value)


@dataclass(frozen=True, slots=True, kw_only=True)
class Process(Manager):
    """Plain processes, found by their command line."""

    kind = "process"
    shorthand = "match"
    identified_by = ("match", "user")

    match: Pattern
    """A POSIX extended regular expression on the whole command line."""
    pidfile: ServerPath | None = None
    """A file that holds its pid. The pid counts only if it also matches."""
    user: User | None = None
    """Only this user's processes match."""
    start: Command | None = None
    """What resume runs, as the user and in the folder that the daemon had."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Systemd(Manager):
    """A systemd unit."""

    kind = "systemd"
    shorthand = "unit"
    identified_by = ("unit", "user")

    unit: Annotated[str, Parsed(_unit)]
    """A service or a scope. `.service` may be left out."""
    user: User | None = None
    """Whose user unit it is. Leave it out for a system unit."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Commands(Manager):
    """Anything with commands of its own."""

    kind = "command"
    identified_by = ("status",)

    stop: Command
    """Asks it to stop."""
    status: Command
    """Exits 0 if it is running and 3 if it is stopped. Anything else is unknown."""
    start: Command | None = None
    """What resume runs."""
    kill: Command | None = None
    """Runs if it is still up after the grace."""
    match: Pattern | None = None
    """A pattern for its processes, as in `process`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Supervisor(Manager):
    """A supervisord program."""

    kind = "supervisor"
    shorthand = "program"
    identified_by = ("program", "config")

    program: Annotated[str, Parsed(_single)]
    """As `supervisorctl status` shows it: name, or group:name."""
    config: ServerPath | None = None
    """The file for `supervisorctl -c`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Pm2(Manager):
    """A pm2 app."""

    kind = "pm2"
    shorthand = "app"
    identified_by = ("app", "user", "home")

    app: Annotated[str, Parsed(_single)]
    """Its name in `pm2 list`."""
    user: User | None = None
    """Whose pm2 runs it."""
    home: ServerPath | None = None
    """Its PM2_HOME."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Launchd(Manager):
    """A launchd job."""

    kind = "launchd"
    shorthand = "label"
    identified_by = ("label", "user")

    label: Operand
    """The job's label."""
    user: User | None = None
    """Whose agent it is."""
    plist: ServerPath | None = None
    """The file that resume loads."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Docker(Manager):
    """A container, or a service of a Compose project."""

    kind = "docker"
    shorthand = "container"
    identified_by = ("container", "project", "service", "engine")

    container: Operand | None = None
    """The container's name."""
    project: Operand | None = None
    """The Compose project."""
    service: Operand | None = None
    """The service in that project."""
    engine: Literal["docker", "podman"] = "docker"
    """The program that runs it."""

    def problems(self) -> Iterator[Finding]:
        if self.container and (self.project or self.service):
            yield "container", "a container and a Compose service are both named; keep one of them"
        elif not self.container and not (self.project and self.service):
            yield "", "it names no container; give `container`, or both `project` and `service`"


@dataclass(frozen=True, slots=True, kw_only=True)
class Kubernetes(Manager):
    """Workloads in a cluster, reached through kubectl on the server."""

    kind = "kubernetes"
    identified_by = ("context", "namespace", "kubeconfig", "resources")

    context: Operand
    """The kubectl context. It is required, so that a halt cannot land on whichever cluster is current."""
    resources: Annotated[tuple[Annotated[str, Parsed(_workload)], ...], NOT_EMPTY]
    """Each is deployment/NAME, statefulset/NAME, cronjob/NAME or job/NAME."""
    namespace: Operand | None = None
    """Default: the context's."""
    kubeconfig: ServerPath | None = None
    """The file for `kubectl --kubeconfig`."""


MANAGERS = (Process, Systemd, Commands, Supervisor, Pm2, Launchd, Docker, Kubernetes)
