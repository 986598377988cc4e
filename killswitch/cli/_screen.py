"""Output that can never stop a halt, whatever has become of the terminal, the pipe or the disk."""

import contextlib
import os
import queue
import select
import sys
import threading
from collections.abc import Iterable

from killswitch.report.lines import Line, Tone, rows

STDOUT, STDERR = 1, 2


class Screen:
    """One output stream. A thread does the writing, because a full pipe or a Ctrl-S blocks the writer."""

    def __init__(self, descriptor: int, outbox: "Outbox") -> None:
        self._descriptor = descriptor
        self._outbox = outbox
        self.is_terminal = os.isatty(descriptor)
        self.can_redraw = self.is_terminal and os.environ.get("TERM", "dumb") != "dumb"
        self._colour = self.can_redraw and not os.environ.get("NO_COLOR")

    def size(self) -> os.terminal_size:
        """Columns and rows, as they are now."""
        with contextlib.suppress(OSError):
            if all(size := os.get_terminal_size(self._descriptor)):
                return size
        return os.terminal_size((80, 24))

    def say(self, text: str = "", tone: Tone = Tone.PLAIN, *, whole: bool = False) -> None:
        """Print one line of text from anywhere."""
        self.show([Line(text, tone, whole)])

    def show(self, lines: Iterable[Line]) -> None:
        """Print lines, escaped; on a terminal also wrapped and coloured."""
        width = self.size().columns if self.is_terminal else _asked_width()
        self.write("".join(self.paint(row, line.tone) + "\n" for line in lines for row in rows(line, width)))

    def paint(self, row: str, tone: Tone) -> str:
        """The row in its tone, where there is colour."""
        return f"\x1b[{tone}m{row}\x1b[m" if tone and self._colour else row

    def write(self, text: str) -> None:
        """Print text as it is. Only for what the program itself composed."""
        encoding = getattr(sys.stdout, "encoding", None) or "ascii"
        self._outbox.post(self._descriptor, text.encode(encoding, "backslashreplace"))


def _asked_width() -> int | None:
    """A log is easier to search with its lines whole, so a pipe is wrapped only on request."""
    columns = os.environ.get("COLUMNS", "")
    return (int(columns) or None) if columns.isdecimal() else None


class Outbox:
    """What is waiting to be written to stdout and stderr, in order."""

    def __init__(self) -> None:
        self._waiting: queue.Queue[tuple[int, bytes]] = queue.Queue()
        self.lost = False
        """Some of stdout could not be written."""
        threading.Thread(target=self._deliver, daemon=True).start()

    @property
    def stalled(self) -> bool:
        """Whether the reader is behind, so that what is only for the moment can be skipped."""
        return not self._waiting.empty()

    def post(self, descriptor: int, data: bytes) -> None:
        """Queue `data`. Never blocks and never raises."""
        self._waiting.put((descriptor, data))

    def flush(self) -> None:
        """Wait until everything is written or lost."""
        self._waiting.join()

    def _deliver(self) -> None:
        while True:
            descriptor, data = self._waiting.get()
            try:
                _write_all(descriptor, data)
            except OSError:
                self.lost |= descriptor == STDOUT
            self._waiting.task_done()


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # A program that shares the descriptor made it non-blocking, as ssh does.
            select.select([], [descriptor], [])
