"""Questions for the person at the terminal."""

import contextlib
import os
import sys
import termios
from collections.abc import Iterator

from killswitch.cli._screen import Outbox, Screen

STDIN = 0


def ask(question: str, screen: Screen, outbox: Outbox, *, hidden: bool = False) -> str | None:
    """One typed line, or None after Ctrl-C, Ctrl-D or a hang-up."""
    typed = b""
    with contextlib.suppress(OSError, termios.error, KeyboardInterrupt), _echo(not hidden):
        screen.write(question)
        outbox.flush()
        while not typed.endswith(b"\n") and (more := os.read(STDIN, 4096)):
            typed += more
    if hidden or not typed.endswith(b"\n"):
        screen.write("\n")
    if not typed.endswith(b"\n"):
        return None
    return typed.rstrip(b"\r\n").decode(sys.getfilesystemencoding(), "surrogateescape")


@contextlib.contextmanager
def _echo(wanted: bool) -> Iterator[None]:
    before = termios.tcgetattr(STDIN)
    during = list(before)
    if not wanted:
        during[3] &= ~termios.ECHO
    termios.tcsetattr(STDIN, termios.TCSANOW, during)
    try:
        yield
    finally:
        termios.tcsetattr(STDIN, termios.TCSANOW, before)
