"""What a server's notes ask a resume to undo. Pure."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from killswitch.model import Kind, Status, Step
from killswitch.remote.folder import Folder, Note
from killswitch.remote.jobs import Undo
from killswitch.remote.targets import Target, owner
from killswitch.switch.context import Context
from killswitch.text import printable


@dataclass(frozen=True, slots=True)
class Chores:
    """One server's part of a resume."""

    undos: tuple[Undo, ...]
    faults: tuple[Step, ...]
    """Notes that cannot be acted on."""


def leftovers(inventory_name: str, folder: Folder, released: Collection[str]) -> set[str]:
    """The ids of released halts that have left a record or a note here."""
    ids = {*folder.halts, *(note.halt_id for note in _ours(inventory_name, folder))}
    return {halt_id for halt_id in ids if halt_id in released or halt_id in folder.released}


def chores(
    context: Context, server: str, folder: Folder, ids: Collection[str], leave_down: Collection[str]
) -> Chores:
    """The targets whose last hold goes once `ids` are released."""
    inventory = context.inventory
    known = {target.key: target for target in _declared(context, server)}
    holding = [note for note in folder.notes.values() if note.halt_id not in {*ids, *folder.released}]
    held_keys = {note.key for note in holding}
    # Under a changed pattern or unit, one daemon has two keys. Its name still ties them together.
    held_names = {note.target.name for note in holding if note.target and note.owner == owner(inventory.name)}
    undos, faults = [], []
    for key in dict.fromkeys(note.key for note in _ours(inventory.name, folder) if note.halt_id in ids):
        notes = sorted(
            (note for note in folder.notes.values() if note.key == key), key=lambda note: note.halt_id
        )
        trusted = [note for note in notes if note.trusted]
        target = known.get(key) or next((note.target for note in reversed(trusted) if note.target), None)
        if key in held_keys or (target and target.name in held_names):
            continue
        unusable = [note for note in notes if not (note.trusted and target)]
        faults += [_fault(context, server, note, target) for note in unusable]
        if target and trusted:
            undos.append(_undo(target, trusted, leave_down))
    return Chores(tuple(_told_apart(undos)), tuple(faults))


def steps(server: str, undos: Sequence[Undo]) -> Iterator[Step]:
    """The planned step of each undo."""
    for undo in undos:
        stays = undo.target.kind is Kind.DAEMON and (undo.forget or not undo.running)
        yield Step(
            undo.target.kind, undo.target.name, server, Status.PLANNED, detail="stays down" if stays else ""
        )


def _ours(inventory_name: str, folder: Folder) -> list[Note]:
    mine = owner(inventory_name)
    return [note for note in folder.notes.values() if note.owner == mine]


def _declared(context: Context, server: str) -> list[Target]:
    """The inventory's word comes before a note's: someone may have added the missing `start`."""
    env_files = (Target.of(file) for file in context.inventory.env_files if server in file.servers)
    return [*context.site(context.inventory.servers[server]).daemons, *env_files]


def _undo(target: Target, notes: Sequence[Note], leave_down: Collection[str]) -> Undo:
    # A file that was locked twice was replaced in between, and the later one is the one to restore.
    ordered = notes[::-1] if target.kind is Kind.ENV_FILE else notes
    return Undo(
        target,
        files=tuple(note.file_name for note in notes),
        running=any(note.running for note in notes),
        facts=tuple(dict.fromkeys(fact for note in ordered for fact in note.facts)),
        forget=target.name in leave_down,
    )


def _told_apart(undos: Sequence[Undo]) -> Iterator[Undo]:
    """Two targets with one name each keep a step of their own."""
    seen = set()
    for undo in undos:
        target = undo.target
        yield (
            replace(undo, target=replace(target, name=f"{target.name} ({target.key})"))
            if target.name in seen
            else undo
        )
        seen.add(target.name)


def _fault(context: Context, server: str, note: Note, target: Target | None) -> Step:
    path = f"{context.inventory.servers[server].dir}/undo/{note.file_name}"
    if note.trusted:
        detail = f"{path} is empty or of a newer format; resume from the controller that halted, or delete it"
    else:
        detail = f"another user wrote {path}, so it is not trusted; resume as that user, or delete it"
    name = f"note {note.halt_id} on {target.name if target else note.key}"
    return Step(
        target.kind if target else Kind.DAEMON,
        printable(name),
        server,
        Status.FAILED,
        detail=printable(detail),
    )
