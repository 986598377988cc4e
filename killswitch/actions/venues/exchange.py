"""Listing and cancelling through ccxt's common calls. A tested venue refines this in `dialects`."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

import ccxt.async_support as ccxt

from killswitch.actions.venues.account import Account
from killswitch.actions.venues.client import Client, Unusable, hinting
from killswitch.actions.venues.orders import Book, Market, Order, Position, Purpose, Scope

Raw = dict[str, Any]

MAX_SYMBOLS = 50
"""The most markets that are asked one by one."""

_TYPE_KEYS = ("type", "origType", "orderType", "order_type", "ordertype", "stopOrderType")


class Reply(Enum):
    """What a venue said to a cancel. Only a later listing says what became of the order."""

    ACCEPTED = auto()
    NOT_FOUND = auto()


class Batch(NamedTuple):
    """Orders, and the request that cancels them and returns the ids that the venue accepted."""

    orders: Sequence[Order]
    send: Callable[[Sequence[Order]], Awaitable[set[str]]]


@dataclass(frozen=True, slots=True)
class Listing:
    """A book's open orders, and whether there may be more behind them."""

    orders: list[Order]
    cut: bool = False


class Exchange(Client):
    """Any venue that ccxt knows."""

    tested: ClassVar[bool] = False

    def __init__(self, account: Account) -> None:
        super().__init__(account)
        self._loaded_at = float("-inf")
        self._loading = asyncio.Lock()
        self.markets: dict[str, Market] = {}

    async def load_markets(self, since: float = float("-inf")) -> None:
        """Have a list of markets that was fetched after `since`, on the monotonic clock."""
        if self.has_markets(since):
            return
        async with self._loading:  # ccxt shares one load, and a caller that gives up cancels it for all.
            if self.has_markets(since):
                return
            found = await self.call(self.api.load_markets, self.has_markets())
            self.markets = {symbol: _market(raw) for symbol, raw in found.items()}
            self._loaded_at = time.monotonic()

    def has_markets(self, since: float = float("-inf")) -> bool:
        """Whether it has such a list now."""
        return self._loaded_at > since

    async def knows(self, name: str) -> bool:
        """Whether `name` means some market here."""
        return any(market.is_among([name]) for market in self.markets.values())

    def market(self, symbol: str) -> Market:
        """The market that ccxt calls `symbol`."""
        return self.markets.get(symbol) or Market(symbol, known=False)

    def books(self, scope: Scope) -> list[Book]:
        """Every list that may hold an order, the conditional ones first.

        An order that triggers moves to the plain book, and would slip between the two otherwise.
        """
        books = [book for kind in self.kinds(scope) for book in self.books_of(*kind)]
        return sorted(books, key=lambda book: not book.flags)

    def books_of(self, kind: str, sub: str | None) -> Iterator[Book]:
        """The lists of one market type, as ccxt's table of features describes them."""
        features = (self.api.features or {}).get(kind) or {}
        traits = ((features.get(sub) or {}) if sub else features).get("fetchOpenOrders") or {}
        where = {"type": kind, **({"subType": sub} if sub else {})}
        flagged: list[Raw] = [{flag: True} for flag in ("trigger", "trailing") if traits.get(flag)]
        for flags in (*flagged, {}):
            yield Book(where, flags, traits.get("limit"), bool(traits.get("symbolRequired")))

    async def list_book(self, book: Book, scope: Scope) -> Listing:
        """The open orders of one book: all of them if the venue will say, else those in `scope`."""
        if not book.per_symbol:
            try:
                listing = await self.list_pages(book, None)
            except ccxt.ArgumentsRequired:
                pass
            else:
                if not listing.cut or scope.whole or len(self._symbols(book, scope)) > MAX_SYMBOLS:
                    return listing
        symbols = self._symbols(book, scope)
        if len(symbols) > MAX_SYMBOLS:
            raise Unusable(f"it lists orders one market at a time; name up to {MAX_SYMBOLS} in `symbols`")
        pages = [await self.list_pages(book, symbol) for symbol in symbols]
        return Listing([order for page in pages for order in page.orders], any(page.cut for page in pages))

    async def list_pages(self, book: Book, symbol: str | None) -> Listing:
        """One page. ccxt's `paginate` passes over errors and stops early, both without a word."""
        params = {**(book.where if symbol is None else {}), **book.flags}
        with hinting(book.where):
            found = await self.call(self.api.fetch_open_orders, symbol, None, book.page, params)
        return Listing([self.order(raw, book) for raw in found], 0 < (book.page or 0) <= len(found))

    def order(self, raw: Raw, book: Book) -> Order:
        """An order from ccxt's."""
        market, buys = self.market(str(raw["symbol"])), raw["side"] == "buy"
        purpose = self.purpose(raw, book)
        if purpose is Purpose.STOP and self.is_cash(raw, book):
            purpose = Purpose.TRADE if buys else Purpose.PROTECT  # Only what is held can be sold.
        return Order(str(raw["id"]), market, buys, purpose, book, raw["status"] == "canceling")

    def purpose(self, raw: Raw, book: Book) -> Purpose:
        """What an order is for. ccxt's own `type` calls a stop a limit or a market order."""
        if raw.get("reduceOnly"):
            return Purpose.PROTECT
        info = {**raw["info"], **(raw["info"].get("descr") or {})}
        kind = " ".join(str(info.get(key)) for key in _TYPE_KEYS).lower()
        stops = "stop" in kind or "trail" in kind or raw.get("triggerPrice") or book.flags.get("trigger")
        return Purpose.STOP if stops and "take" not in kind else Purpose.TRADE

    def is_cash(self, raw: Raw, book: Book) -> bool:
        """Whether an order trades what the account holds, so that no position stands for it."""
        return bool(self.api.markets.get(raw["symbol"], {}).get("spot")) and "marginMode" not in book.flags

    def batches(self, orders: Sequence[Order], scope: Scope) -> list[Batch]:
        """Requests that each cancel several of `orders`. Whatever they miss is cancelled by id."""
        return []

    async def cancel(self, order: Order) -> Reply:
        """Cancel one order, or raise the venue's reason."""
        try:
            await self.call(self.api.cancel_order, order.id, order.market.symbol, dict(order.book.flags))
        except ccxt.BaseError as error:
            if self.is_not_found(error):
                return Reply.NOT_FOUND
            raise
        return Reply.ACCEPTED

    def is_not_found(self, error: Exception) -> bool:
        """Whether a cancel failed because the order had already ended."""
        return isinstance(error, ccxt.OrderNotFound)

    async def cancel_unseen(self) -> int:
        """Cancel the whole account's orders without a listing, where one request can. Returns how many."""
        return 0

    async def positions(self, scope: Scope, symbols: Sequence[str] = ()) -> list[Position] | None:
        """The open positions, at least those in `symbols`. None if ccxt cannot list them here."""
        if not self.api.has.get("fetchPositions"):
            return None
        # With no symbol, ccxt asks about one market type only.
        asked: list[list[str] | None] = [[symbol] for symbol in symbols] or [None]
        return [held for one in asked for held in self.held(await self.call(self.api.fetch_positions, one))]

    def held(self, found: list[Raw]) -> list[Position]:
        """The positions among ccxt's that are not flat."""
        return [
            Position(self.market(str(raw["symbol"])), raw["side"] == "long", abs(raw["contracts"]))
            for raw in found
            if raw["contracts"]
        ]

    def kinds(self, scope: Scope) -> list[tuple[str, str | None]]:
        """The market types that the inventory allows, each with `linear`, `inverse` or None."""
        allowed = (self.api.markets[symbol] for symbol, one in self.markets.items() if scope.allows(one))
        return list(dict.fromkeys((raw["type"], raw.get("subType")) for raw in allowed))

    def _symbols(self, book: Book, scope: Scope) -> list[str]:
        kind = (book.where["type"], book.where.get("subType"))
        held = (self.api.markets[symbol] for symbol, one in self.markets.items() if scope.holds(one))
        return [raw["symbol"] for raw in held if (raw["type"], raw.get("subType")) == kind]


def _market(raw: Raw) -> Market:
    aliases = (raw.get(key) for key in ("id", "altname", "wsId"))
    return Market(raw["symbol"], tuple(str(alias) for alias in aliases if alias))
