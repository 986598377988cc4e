"""Gaps in text that is made now, for values that the script has only when it runs."""

import os
import re

from killswitch.remote import quote

_MARK = os.urandom(12).hex()
_BLANK = re.compile(f"{_MARK}([a-z_]+){_MARK}")


def blank(variable: str) -> str:
    """Stands for the script's `kx_<variable>`. It passes unchanged through shell, SQL and JSON quoting.

    The value lands inside those quotes as it is, so it must never hold a single quote.
    """
    return f"{_MARK}{variable}{_MARK}"


def word(text: str) -> str:
    """One shell word for the text, with its blanks filled."""
    return _BLANK.sub(lambda found: f"'\"$kx_{found[1]}\"'", quote(text))
