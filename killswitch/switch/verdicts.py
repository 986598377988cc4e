"""Turns one server's events into steps. A step that it never reported is unknown."""

from collections.abc import Sequence
from dataclasses import replace

from killswitch.inventory import Server
from killswitch.model import Status, Step
from killswitch.remote import Event
from killswitch.switch.board import Board
from killswitch.text import printable

OVERTAKEN = "a new halt arrived during the resume"
_VERDICTS = {status.value: status for status in (Status.DONE, Status.ALREADY, Status.FAILED, Status.UNKNOWN)}


class Verdicts:
    """`steps` is the record's step, then one for each of the job's targets."""

    def __init__(self, server: Server, steps: Sequence[Step], board: Board) -> None:
        self._server, self._board = server, board
        self.steps = {"record": steps[0], **{str(n): step for n, step in enumerate(steps[1:])}}
        self._open = dict(self.steps)
        self.running: set[str] = set()
        """The targets that the server saw still running when it gave up on them."""

    def take(self, event: Event) -> None:
        """Read a `step` event. After a cut connection the first verdict stands."""
        number, word, held, detail, running = event.padded(5)
        if word in _VERDICTS:
            if running == "1" and word == Status.FAILED:
                self.running.add(number)
            self.give(number, _VERDICTS[word], detail, held=held == "1")

    def give(
        self, number: str, status: Status, detail: str, *, held: bool = False, spared: bool = False
    ) -> None:
        """Settle one step, unless it is settled."""
        if planned := self._open.pop(number, None):
            step = replace(planned, status=status, detail=printable(detail), held=held, spared=spared)
            # Being retired excuses a server's silence, never a daemon that is seen to run.
            self._board.put(step if number in self.running else excuse(step, self._server))

    def close(self, status: Status, detail: str) -> None:
        """Settle all that is still open."""
        for number in list(self._open):
            self.give(number, status, detail or f"{self._server.name} did not report it")


def excuse(step: Step, server: Server) -> Step:
    """A retired server's failure is shown, but does not fail the run."""
    if step.ok or not server.retired:
        return step
    return replace(step, excused=True, detail=printable(f"retired ({server.retired}): {step.detail}"))
