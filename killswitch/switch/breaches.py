"""Where a server falls short of the active halts, and what to send it. Pure."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from killswitch.model import Halt, State
from killswitch.plan import ServerPlan
from killswitch.remote import Outcome, folder
from killswitch.remote.folder import Folder

Wanted = Sequence[tuple[Halt, ServerPlan]]
"""The active halts that cover one server, the highest first."""


@dataclass(frozen=True, slots=True)
class Sighting:
    """One survey of one server. A daemon whose state is unknown is in none of the sets."""

    folder: Folder
    running: frozenset[str]
    stopped: frozenset[str]
    gated: frozenset[str]
    """Running, with evidence that its gate reads the records."""
    busy: bool
    """A halt was at work there."""

    @classmethod
    def of(cls, outcome: Outcome, daemons: Sequence[str], inventory_name: str) -> "Sighting":
        """From a survey of these daemons."""
        said = {event.padded(1)[0]: event.padded(4) for event in outcome.events if event.name == "state"}
        states = [(name, said[str(n)]) for n, name in enumerate(daemons) if str(n) in said]
        return cls(
            folder.read(outcome.events, inventory_name),
            frozenset(name for name, fields in states if fields[1] == State.RUNNING),
            frozenset(name for name, fields in states if fields[1] == State.STOPPED),
            frozenset(name for name, fields in states if fields[3] == "1"),
            any(event.name == "halting" for event in outcome.events),
        )


def binding(wanted: Wanted, here: Folder, folders: Mapping[str, Folder]) -> Wanted:
    """The halts that this server must obey, whatever a resume elsewhere has got round to.

    One that it lacks does not bind it while more servers have released it than hold it: that resume
    may have missed too many of them ever to have a majority.
    """
    return [
        (halt, plan)
        for halt, plan in wanted
        if halt.id not in here.released and (halt.id in here.halts or _lead(halt, folders.values()) >= 0)
    ]


def escapes(wanted: Wanted, seen: Sighting, suspects: Collection[str]) -> Iterator[tuple[Halt, ServerPlan]]:
    """For each halt, a plan of only the suspects that run in spite of it. None is in two plans."""
    loose = set(seen.running.intersection(suspects))
    for halt, plan in wanted:
        spared = plan.gated & seen.gated if halt.id in seen.folder.halts else frozenset()
        if daemons := tuple(daemon for daemon in plan.daemons if daemon.name in loose - spared):
            loose.difference_update(daemon.name for daemon in daemons)
            yield halt, replace(plan, daemons=daemons, env_files=())


def _lead(halt: Halt, folders: Iterable[Folder]) -> int:
    return sum(-1 if halt.id in one.released else halt.id in one.halts for one in folders)
