"""Assembles what a server's shell reads: the shell files, then jobs."""

import functools
import os
import re
from dataclasses import dataclass, replace

from killswitch.remote.request import Request

CORE = "lib/core.sh"
STANDBY = "lib/standby.sh"
AHEAD = "lib/ahead.sh"
_MARK = os.urandom(12).hex()
_BLANK = re.compile(f"{_MARK}([a-z_]+){_MARK}")


@dataclass(frozen=True, slots=True)
class Job:
    """Shell text for one server. It may run again after a cut connection, so it must be idempotent."""

    body: str
    needs: tuple[str, ...] = ()
    """The files of this package that define what the body calls."""
    timeout: float = 10.0
    """For the login and the first event, and then for each further one."""
    urgent: bool = False
    """It takes the look-ahead and the scanners that a kept session has waiting."""
    extra: float = 0.0
    """What the size of the work adds to the timeout, once the server has shown that it is alive."""
    fixed: str = ""
    """The part of the body that is the same each time, so that a kept session can have it beforehand."""
    request: Request | None = None
    """What an installed helper is sent instead, as it has the body already."""

    def answering_within(self, deadline: float) -> "Job":
        """The same long and silent job, but a dead server is given up at the deadline."""
        first = min(self.timeout, deadline)
        return replace(self, body=f"ks_emit began\n{self.body}", timeout=first, extra=self.timeout - first)


def quote(text: str) -> str:
    """One shell word that stands for exactly this text. No shell can hold a NUL, so that is dropped."""
    return "'" + text.replace("\0", "").replace("'", "'\\''") + "'"


def assign(**values: object) -> str:
    """Shell that sets these variables."""
    return " ".join(f"{name}={quote(str(value))}" for name, value in values.items())


def blank(name: str) -> str:
    """Stands for a value that a script learns when it runs. Shell, SQL and JSON quoting leave it alone."""
    return f"{_MARK}{name}{_MARK}"


def fill(text: str, prefix: str) -> str:
    """Shell whose blanks, which stand in single quotes, come from variables. A `*_list` is split."""

    def variable(found: re.Match[str]) -> str:
        return f"'\"${prefix}{found[1]}\"'"

    return _BLANK.sub(variable, re.sub(f"'{_MARK}([a-z_]+_list){_MARK}'", rf"${prefix}\1", text))


def to_bytes(text: str) -> bytes:
    """File names that are not UTF-8 go back to a server as they came."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="replace")


@functools.cache
def library(name: str) -> str:
    """A file without its comments and indentation: bash reads a pipe one byte at a time."""
    with open(os.path.join(os.path.dirname(__file__), name), encoding="utf-8") as file:
        lines = [line.strip(" \n") for line in file]
    text = "".join(f"{line}\n" for line in lines if line and not line.startswith(("#", "// ")))
    if not name.endswith(".sh"):
        return f"ks_{os.path.basename(name).replace('.', '_')}={quote(text)}\n"
    return text


def frame(body: str, nonce: str, urgent: bool = False) -> str:
    """A job as one command, which a shell starts only once all of it has arrived.

    It runs in the background, so that a slow job never holds up the next, and without the
    script's input, which its children would eat. `jobs` makes the shell forget finished ones.
    """
    if urgent:
        return f"{{ (\nks_job {nonce} standby\n{body}\nks_end\n) </dev/null & ks_dismiss; ks_ahead_of=; }}\n"
    return f"jobs >/dev/null\n(\nks_job {nonce}\n{body}\nks_end\n) </dev/null &\n"


def kept(text: str) -> str:
    """Shell that runs a library's text and keeps it, for a watcher to take along."""
    return f'ks_text={quote(text)}\nks_source=${{ks_source-}}$ks_text\neval "$ks_text"\n' if text else ""
