"""One server's part of a resume."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from killswitch.inventory import Server
from killswitch.model import Halt, Kind, Status, Step
from killswitch.plan import RECORD, ServerPlan
from killswitch.remote import Event, jobs
from killswitch.remote.folder import BUSY
from killswitch.switch import undoing
from killswitch.switch.board import Board
from killswitch.switch.context import Context
from killswitch.switch.stopping import Order, stop_server
from killswitch.switch.verdicts import OVERTAKEN, Verdicts, excuse

_RELEASE_VERSION = 1


@dataclass(frozen=True, slots=True)
class Release:
    """The ids to release on one server, and what must stay halted there."""

    server: Server
    ids: tuple[str, ...]
    chores: undoing.Chores
    remaining: tuple[tuple[Order, ServerPlan], ...]

    def steps(self) -> list[Step]:
        """The record's step, then one for each undo."""
        name = self.server.name
        return [Step(Kind.RECORD, RECORD, name, Status.PLANNED), *undoing.steps(name, self.chores.undos)]


async def hold_the_rest(context: Context, release: Release) -> list[Step]:
    """Apply the halts that remain. Returns the steps that were not verified."""
    failures = []
    for order, plan in release.remaining:
        board = Board()
        await stop_server(context, order, plan, board)
        failures += [step for step in board.steps if step.status in (Status.FAILED, Status.UNKNOWN)]
    return failures


def not_released(release: Release, failures: Sequence[Step]) -> Step:
    """The record's step, for a server on which what remains could not be verified."""
    first = failures[0]
    detail = f"not released, because what stays halted is not verified: {first.name}: {first.detail}"
    return excuse(replace(release.steps()[0], status=first.status, detail=detail, held=True), release.server)


async def release_server(
    context: Context, release: Release, signed: Halt, board: Board, undone: set[tuple[str, str]]
) -> None:
    """Release the ids and undo. As each undo is verified, its server and notes go into `undone`."""
    server, undos, steps = release.server, release.chores.undos, release.steps()
    who = {
        "version": _RELEASE_VERSION,
        "actor": signed.actor,
        "reason": signed.reason,
        "at": signed.started_at,
    }
    job = jobs.release_job(context.site(server), context.inventory.name, release.ids, json.dumps(who), undos)
    verdicts = Verdicts(server, steps, board)
    files = {str(number): undo.files for number, undo in enumerate(undos)}
    overtaken = set()

    def take(event: Event) -> None:
        number, word = event.padded(2)
        if event.name == "overtaken":
            overtaken.add(number)
        elif event.name == "busy":
            verdicts.close(Status.FAILED, BUSY)
        elif event.name == "undone":
            undone.update((server.name, file) for file in files.get(number, ()))
        elif event.name == "step" and number in overtaken:
            again = (
                "it is halted again"
                if word in (Status.DONE, Status.ALREADY)
                else "it may be running; halt again"
            )
            verdicts.give(number, Status.FAILED, f"{OVERTAKEN}, and {again}")
        elif event.name == "step":
            verdicts.take(event)

    outcome = await context.fleet.run(server, job, take)
    verdicts.close(Status.UNKNOWN, outcome.error)
