"""A venue with its credentials read: what the controller hands to the worker."""

import re
from dataclasses import dataclass, field
from typing import Any

from killswitch.text import printable

_QUERY = re.compile(r"(https?://[^\s?]*)\?\S*")


@dataclass(frozen=True, slots=True)
class Account:
    """One entry of `venues`, as plain JSON values."""

    name: str
    ccxt: str
    keep_protective: bool
    timeout: float
    settle: float
    credentials: dict[str, str] = field(repr=False)
    sandbox: bool = False
    symbols: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    url: str | None = None

    def scrub(self, text: str) -> str:
        """A venue's words as one short line, without credentials or signed query strings."""
        for value in filter(None, self.credentials.values()):
            text = text.replace(value, "***")
        return printable(" ".join(_QUERY.sub(r"\1", text).split()), 240)
