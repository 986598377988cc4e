"""Asks the servers what they hold, and brings the journal into line with it."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from killswitch.inventory import Server
from killswitch.journal import Journal
from killswitch.model import Halt, Kind, Status, Step
from killswitch.plan import RECORD
from killswitch.remote import Outcome, folder, jobs
from killswitch.remote.folder import Folder, Note
from killswitch.remote.targets import Target
from killswitch.switch import kept, rules
from killswitch.switch.context import Context
from killswitch.switch.verdicts import excuse
from killswitch.text import fold, printable


@dataclass
class Memory:
    """What the journal knows."""

    active: list[Halt] = field(default_factory=list)
    released: set[str] = field(default_factory=set)
    notes: list[tuple[str, Note]] = field(default_factory=list)
    owed: kept.Owed = field(default_factory=kept.Owed)

    @classmethod
    def read(cls, journal: Journal) -> "Memory":
        """All of it, now."""
        return cls(
            journal.active(), journal.released(), [*kept.notes(journal).values()], kept.Owed.read(journal)
        )


@dataclass(frozen=True, slots=True)
class Reading:
    """The fleet at one moment."""

    view: rules.View
    folders: Mapping[str, Folder]
    """Of the servers that could be read, with the notes that the controller kept for them."""
    outcomes: Mapping[str, Outcome]
    problems: Sequence[Step]
    """One for each server that could not be read, or whose folder needs a person."""
    owed: kept.Owed


async def read_fleet(
    context: Context,
    servers: Sequence[str],
    targets: Callable[[Server], Sequence[Target]] = lambda server: (),
    gated: Collection[str] = (),
    *,
    settled: bool = False,
) -> Reading:
    """Survey these servers side by side, with the state of each one's `targets`.

    With `settled`, only the folders are read, and each only once no halt is at work there.
    """
    inventory = context.inventory
    memory = await context.ask_journal(Memory.read, Memory())
    asks = rules.ids_by_server(memory.active)

    async def survey(server: Server) -> Outcome:
        site, ask = context.site(server), asks.get(server.name, ())
        job = jobs.notes_job(site, ask) if settled else jobs.survey_job(site, targets(server), gated, ask)
        return await context.fleet.run(server, job)

    surveyed = await asyncio.gather(*(survey(inventory.servers[name]) for name in servers))
    outcomes = dict(zip(servers, surveyed, strict=True))
    folders, problems = {}, []
    for name, outcome in outcomes.items():
        found = folder.read(outcome.events, inventory.name)
        if found.whole:
            folders[name] = found
        if trouble := "; ".join(found.faults) or ("" if found.whole else outcome.error or "no report"):
            status = Status.FAILED if found.whole else Status.UNKNOWN
            step = Step(Kind.RECORD, RECORD, name, status, detail=printable(trouble))
            problems.append(excuse(step, inventory.servers[name]))
    for name, note in memory.notes:
        if name in folders:
            folders[name].add_note(note)
    view = await agree(context, memory, folders)
    return Reading(view, folders, outcomes, problems, memory.owed)


def warn_of_others(context: Context, folders: Mapping[str, Folder]) -> None:
    """Another inventory's halt keeps gates shut and daemons down, and only that inventory can release it."""
    holders: dict[str, list[str]] = {}
    for name, found in folders.items():
        for halt in found.others:
            holders.setdefault(f"{halt.level.title} of the inventory {halt.inventory or '?'}", []).append(
                name
            )
    for what, names in holders.items():
        article = "an" if what.startswith("a") else "a"
        holds = "holds" if len(set(names)) == 1 else "hold"
        context.warn(f"{', '.join(fold(names))} also {holds} {article} {what}")


async def agree(context: Context, memory: Memory, folders: Mapping[str, Folder]) -> rules.View:
    """The view of the fleet, with the journal corrected where most servers say otherwise."""
    view = rules.view(context.inventory, memory.active, memory.released, folders)

    def correct(journal: Journal) -> None:
        journal.release(view.dropped)
        journal.add(*view.adopted)

    if view.dropped or view.adopted:
        await context.ask_journal(correct, None)
    return view
