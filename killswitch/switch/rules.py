"""Which halts are active, from the journal and what the servers say. Pure.

No clock or leader is needed: a halt is active until its id is released. One server cannot speak
for the fleet, so the journal drops or adopts a halt only on the word of most of its servers.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from killswitch import plan
from killswitch.inventory import Inventory
from killswitch.model import Halt, Level
from killswitch.remote.folder import Folder
from killswitch.remote.targets import owner


@dataclass(frozen=True, slots=True)
class View:
    """The fleet's halts, as well as they can be known."""

    active: tuple[Halt, ...]
    released: frozenset[str]
    """Released for the fleet. A server that still has one of these was missed by a resume."""
    dropped: tuple[str, ...]
    """Active in the journal, but released by most of their servers."""
    adopted: tuple[Halt, ...]
    """Not in the journal, but held by most of their servers."""
    hearsay: Mapping[str, tuple[str, ...]]
    """The other active halts that the journal lacks, each with the servers that hold it."""

    @property
    def level(self) -> Level:
        """The active level."""
        return highest(self.active)

    def confined(self, halt: Halt) -> Halt:
        """A halt as far as it may be applied. Hearsay above level 2, or unreadable, stays where it is."""
        holders = self.hearsay.get(halt.id)
        if holders is None or (halt.level <= Level.TRADING and halt.inventory):
            return halt
        return replace(halt, servers=holders, only=holders)


def highest(halts: Iterable[Halt]) -> Level:
    """The level of the highest of these halts."""
    return max((halt.level for halt in halts), default=Level.NONE)


def view(
    inventory: Inventory, journaled: Sequence[Halt], released: Collection[str], folders: Mapping[str, Folder]
) -> View:
    """Combine the journal's active and released halts with the folders of the servers that answered."""
    ours = {halt.id: halt for halt in journaled}
    copies, holders = _reports(inventory, folders)
    known = {**{halt_id: _likeliest(found) for halt_id, found in copies.items()}, **ours}
    gone = set(released)
    for halt in known.values():
        servers = halt.servers if halt.id in ours else halt.servers or tuple(inventory.servers)
        if _most(servers, {name for name, folder in folders.items() if halt.id in folder.released}):
            gone.add(halt.id)
    active = [
        halt for halt in known.values() if halt.id not in gone and (halt.id in ours or holders[halt.id])
    ]
    news = [halt for halt in active if halt.id not in ours]
    adopted = [
        h for h in news if h.inventory and _most(plan.scope_of(inventory, h).servers, set(holders[h.id]))
    ]
    return View(
        active=tuple(sorted(active, key=lambda halt: halt.id)),
        released=frozenset(gone),
        dropped=tuple(halt_id for halt_id in ours if halt_id in gone),
        adopted=tuple(adopted),
        hearsay={halt.id: tuple(holders[halt.id]) for halt in news if halt not in adopted},
    )


def _reports(
    inventory: Inventory, folders: Mapping[str, Folder]
) -> tuple[dict[str, list[Halt]], dict[str, list[str]]]:
    """Every server's copy of each halt, and the servers on which it is not released."""
    copies: dict[str, list[Halt]] = {}
    holders: dict[str, list[str]] = {}
    mine = owner(inventory.name)
    for name, folder in folders.items():
        # A hold whose record could not be written is a halt all the same.
        unrecorded = {
            note.halt_id: Halt(note.halt_id, note.level or Level.ASSET, "", reason="it has no record")
            for note in folder.notes.values()
            if note.owner == mine
        }
        for halt in {**unrecorded, **folder.halts}.values():
            copies.setdefault(halt.id, []).append(halt)
            holders.setdefault(halt.id, []).extend([] if halt.id in folder.released else [name])
    return copies, holders


def _likeliest(copies: Sequence[Halt]) -> Halt:
    # Equal records are decoded once, so they are one object, and hashing 20,000 names each is spared.
    readable = {id(halt): halt for halt in copies if halt.inventory}
    if not readable:
        return max(copies, key=lambda halt: halt.level)
    return readable[Counter(id(halt) for halt in copies if halt.inventory).most_common(1)[0][0]]


def _most(servers: Sequence[str], agreeing: Collection[str]) -> bool:
    return 2 * sum(name in agreeing for name in set(servers)) > len(set(servers))
