"""Accounts, orders and positions, whatever the venue, and which of them a halt is about."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from killswitch.assets import covers, normalise
from killswitch.text import printable

_QUERY = re.compile(r"(https?://[^\s?]*)\?\S*")

_SEPARATOR = re.compile(r"[-/_ ]")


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


@dataclass(frozen=True, slots=True)
class Market:
    """A market under every name that its venue has for it: BTC/USD, XBT/USD, XXBTZUSD."""

    symbol: str
    aliases: tuple[str, ...] = ()
    known: bool = True
    """False for a bare id that the loaded list of markets lacks."""

    def is_among(self, names: Iterable[str]) -> bool:
        """Whether one of `names`, which may be patterns, means this market."""
        return any(covers(name, spelling) for name in names for spelling in self._spellings(name))

    def resembles(self, name: str) -> bool:
        """Whether `name` is about the same coin or share, as BTC-USD is to BTC/USDT:USDT."""
        wanted, *quote = (_coin(piece) for piece in _SEPARATOR.split(name.strip(), maxsplit=1))
        bases = (_coin(_SEPARATOR.split(spelling)[0]) for spelling in self._spellings("*"))
        return any(base and (wanted == base if quote else wanted.startswith(base)) for base in bases)

    def _spellings(self, name: str) -> list[str]:
        # An id does not show where its base ends, so `ETH-*` would take in ETHFIUSDT.
        return [self.symbol, *(alias for alias in self.aliases if "*" not in name or "/" in alias)]


def _coin(name: str) -> str:
    return normalise(name).strip("*").lstrip("0123456789")  # Binance quotes PEPE as 1000PEPE.


class Purpose(Enum):
    """What an order can do to a position."""

    TRADE = auto()
    PROTECT = auto()
    """It can only reduce one."""
    STOP = auto()
    """It protects a position on the other side, and without one it opens its own."""


@dataclass(frozen=True, slots=True)
class Book:
    """One list of open orders. A venue may keep one per market type and kind of order."""

    where: dict[str, str] = field(default_factory=dict)
    """ccxt parameters that choose the market type, when no symbol does."""
    flags: dict[str, Any] = field(default_factory=dict)
    """ccxt parameters that choose the kind of order, in a listing and in a cancel."""
    page: int | None = None
    per_symbol: bool = False


@dataclass(frozen=True, slots=True)
class Order:
    """An order that a venue listed as open."""

    id: str
    market: Market
    buys: bool
    purpose: Purpose
    book: Book = field(compare=False)
    cancelling: bool = field(default=False, compare=False)

    def to_dict(self) -> dict[str, str]:
        """The order in a step's data. Some venues number orders per symbol."""
        return {"id": self.id, "symbol": self.market.symbol}


@dataclass(frozen=True, slots=True)
class Position:
    """A holding that a halt leaves open."""

    market: Market
    long: bool
    size: float

    def is_guarded_by(self, order: Order) -> bool:
        """Whether `order` would trade against it."""
        return order.buys != self.long and normalise(order.market.symbol) == normalise(self.market.symbol)

    def to_dict(self) -> dict[str, Any]:
        """The position in a step's data."""
        return {"symbol": self.market.symbol, "side": "long" if self.long else "short", "size": self.size}


@dataclass(frozen=True, slots=True)
class MarketScope:
    """The markets whose orders are to go. An empty field narrows nothing."""

    symbols: Sequence[str] = ()
    assets: Sequence[str] = ()

    @property
    def whole(self) -> bool:
        """Whether it is the entire account."""
        return not self.symbols and not self.assets

    def allows(self, market: Market) -> bool:
        """Whether the inventory lets killswitch touch `market`."""
        return not self.symbols or market.is_among(self.symbols)

    def halts(self, market: Market) -> bool:
        """Whether the halt is about `market`."""
        return not self.assets or market.is_among(self.assets)

    def holds(self, market: Market) -> bool:
        """Whether both are so."""
        return self.allows(market) and self.halts(market)
