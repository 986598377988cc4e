"""`venues`: the accounts whose open orders a halt cancels."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Literal

from killswitch.inventory.errors import quoted
from killswitch.inventory.fields import Finding, FreeForm, Name, Names, Parsed, Section, Timeout
from killswitch.inventory.secret import Secret


def _exchange(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]+", word := text.strip().lower()):
        raise ValueError(f"{quoted(text)} is not a ccxt id; write one such as kraken, alpaca or binanceusdm")
    return word


def _base(text: str) -> str:
    # The value stays out of the message: it may hold a password.
    if not re.fullmatch(r"https?://[^\s/@?#$]+(/[^\s?#$]*)?", text.strip()):
        raise ValueError(
            "this is not a base address; write it like https://host:port, with no login or query"
        )
    return text.strip()


@dataclass(frozen=True, slots=True, kw_only=True)
class Venue(Section):
    """An account at an exchange or a broker, reached through ccxt."""

    name: Name = ""
    ccxt: Annotated[str, Parsed(_exchange, type="string")]
    """ccxt's id for the venue, such as kraken, alpaca or binanceusdm."""
    api_key: Secret
    """A key that may list and cancel orders, usually "${NAME}"."""
    secret: Secret
    """The key's secret, usually "${NAME}"."""
    password: Secret | None = None
    """The key's passphrase, on venues that have one."""
    orders: Literal["all", "keep-protective"]
    """Cancel `all` orders, or `keep-protective`: leave stop-loss and reduce-only orders in place."""
    sandbox: bool = False
    """Use the venue's practice service."""
    symbols: Names = ()
    """Touch only these markets; `*` is a pattern. Default: the whole account."""
    options: dict[str, FreeForm] = field(default_factory=dict, hash=False)
    """ccxt's own `options`."""
    url: Annotated[str, Parsed(_base, type="string")] | None = None
    """An address to use in place of the venue's."""
    timeout: Timeout | None = None
    """How long it may go without progress once the trading daemons are down. Default: `deadline`."""

    def cautions(self) -> Iterator[Finding]:
        for key in ("secret", "password"):
            if (value := getattr(self, key)) and not value.names:
                yield key, 'this puts a credential in the file; write "${NAME}" and export it'
