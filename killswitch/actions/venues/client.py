"""Listing and cancelling through ccxt's common calls. A tested venue refines this in `exchanges`.

The client stays within rate limits, retries what may pass, and doubts odd answers.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple
from urllib.parse import urlsplit

import ccxt.async_support as ccxt

from killswitch.actions.venues.orders import Account, Book, Market, MarketScope, Order, Position, Purpose

_ATTEMPTS = 3
BACKOFF = 0.2
LIMITED_PAUSE = 1.0
_INVENTORY_KEYS = {"apiKey": "api_key", "secret": "secret", "password": "password"}

_hints: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("hints", default=())

Raw = dict[str, Any]

MAX_SYMBOLS = 50
"""The most markets that are asked one by one."""

_TYPE_KEYS = ("type", "origType", "orderType", "order_type", "ordertype", "stopOrderType")


class RateLimiter:
    """A token bucket in ccxt's units of cost.

    It replaces ccxt's own, which earns nothing while idle and allows no burst: on Kraken, that
    puts three seconds between a listing and the first cancel.
    """

    def __init__(self, seconds_each: float, burst: float) -> None:
        self._each, self._credit = seconds_each, seconds_each * burst
        self._paid_until = self._paused_until = float("-inf")

    async def take(self, cost: float | None = None) -> None:
        """Wait until a request of this cost may go."""
        cost = 1 if cost is None else cost
        while (wait := max(self._paused_until, self._paid_until if cost else 0) - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        self._paid_until = max(self._paid_until, time.monotonic() - self._credit) + cost * self._each

    def pause(self, seconds: float) -> None:
        """Send nothing for a while, as the venue asked."""
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)


class VenueUnusable(Exception):
    """Asking again will not help. The text gives the cause and the remedy."""


@contextmanager
def _hinting(where: Mapping[str, str]) -> Iterator[None]:
    """Let ccxt choose a route by the market type in `where`, but not send it.

    Where one list holds every type, ccxt passes it on, and a venue may take it for a filter.
    """
    token = _hints.set(tuple((key, where[key]) for key in ("type", "subType") if key in where))
    try:
        yield
    finally:
        _hints.reset(token)


def may_pass(error: Exception) -> bool:
    """Whether `error` is the venue's trouble of the moment, and not its considered answer."""
    return isinstance(error, ccxt.OperationFailed)


class CcxtClient:
    """One account's connection. Building it sends nothing."""

    burst: ClassVar[float] = 0
    """The cost that may be spent at once, on top of ccxt's steady rate."""
    lanes: ClassVar[int] = 1
    """Requests in flight. A venue that wants rising nonces refuses one that was overtaken."""

    def __init__(self, account: Account) -> None:
        if account.ccxt not in ccxt.exchanges:
            raise VenueUnusable(
                f"ccxt {ccxt.__version__} has no venue {account.ccxt!r}; correct the `ccxt` key"
            )
        self.account = account
        # A third, so that one book that hangs leaves time for the others.
        settings = {"options": self.options(), "timeout": account.timeout * 1000 / 3, "timeout_on_exit": 0}
        self.api: Any = getattr(ccxt, account.ccxt)({**account.credentials, **settings})
        self._check_fit()
        if account.sandbox:
            self.enter_sandbox()
        if account.url:
            self.api.urls["api"] = _rebased(self.api.urls["api"], account.url.rstrip("/"))
        self._pace = RateLimiter(self.api.rateLimit / 1000, self.burst)
        self._lanes = asyncio.Semaphore(self.lanes)
        self._fetch, self._sign = self.api.fetch, self.api.sign
        self.api.throttle, self.api.fetch, self.api.sign = (
            self._pace.take,
            self._checked_fetch,
            self._unhinted,
        )

    def options(self) -> dict[str, Any]:
        """ccxt's `options` for this account."""
        return dict(self.account.options)

    def enter_sandbox(self) -> None:
        """Point the client at the venue's practice service."""
        if not self.api.urls.get("test"):
            raise VenueUnusable(f"{self.account.ccxt} has no sandbox; remove `sandbox`, or give a `url`")
        self.api.set_sandbox_mode(True)

    def is_sound(self, path: str, answer: object) -> bool:
        """Whether `answer` has the shape that a question to `path` gets."""
        return isinstance(answer, dict | list)

    async def call(self, request: Callable[..., Awaitable[Any]], *arguments: object) -> Any:
        """Send a request, and again after a 429 or a 5xx."""
        attempt = 0
        while True:
            attempt += 1
            try:
                async with self._lanes:
                    return await request(*arguments)
            except ccxt.OperationFailed as error:
                if isinstance(error, ccxt.DDoSProtection | ccxt.RateLimitExceeded):
                    self._pace.pause(self._retry_after())
                if attempt == _ATTEMPTS or isinstance(error, ccxt.RequestTimeout):
                    raise
            await asyncio.sleep(BACKOFF * attempt)

    def explain(self, error: Exception) -> str:
        """`error` for a step's detail."""
        if isinstance(error, ccxt.RequestTimeout):
            return "no answer"
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        words = self.account.scrub(f"{error}{cause}".removeprefix(self.account.ccxt))
        if isinstance(error, ccxt.AuthenticationError):
            return f"the key was refused: {words}; check it, and that it may list and cancel orders"
        return (
            words if isinstance(error, VenueUnusable | ccxt.BaseError) else f"{type(error).__name__}: {words}"
        )

    async def close(self) -> None:
        """Drop its connections."""
        await self.api.close()

    def _check_fit(self) -> None:
        name, needs = self.account.ccxt, self.api.requiredCredentials
        lacking = [key for key, needed in needs.items() if needed and not getattr(self.api, key)]
        if unoffered := [key for key in lacking if key not in _INVENTORY_KEYS]:
            raise VenueUnusable(
                f"{name} signs in with {unoffered[0]}, which `venues` cannot give; use a hook"
            )
        if lacking:
            raise VenueUnusable(f"{name} needs `{_INVENTORY_KEYS[lacking[0]]}`; add it to the venue")
        if not (self.api.has.get("fetchOpenOrders") and self.api.has.get("cancelOrder")):
            raise VenueUnusable(f"ccxt cannot list and cancel open orders on {name}; use a hook")

    def _unhinted(self, path: str, api: object, method: str, params: Any, *rest: Any) -> Any:
        hints = [key for key, value in _hints.get() if key in params and params[key] == value]
        return self._sign(path, api, method, self.api.omit(params, hints) if hints else params, *rest)

    async def _checked_fetch(self, url: str, method: str = "GET", *rest: Any) -> Any:
        if self.account.url and not url.startswith(self.account.url.rstrip("/") + "/"):
            raise VenueUnusable(f"ccxt would go round `url` to {urlsplit(url).hostname}; remove `url`")
        answer = await self._fetch(url, method, *rest)
        # ccxt reads a maintenance page, or any body that it does not expect, as "no orders".
        if method != "DELETE" and not self.is_sound(urlsplit(url).path, answer):
            raise ccxt.BadResponse(f"an unreadable answer from {url}")
        return answer

    def _retry_after(self) -> float:
        headers = {name.lower(): value for name, value in (self.api.last_response_headers or {}).items()}
        asked = headers.get("retry-after", "")
        return min(float(asked), 3600) if asked.isdecimal() else LIMITED_PAUSE


def _rebased(addresses: Any, base: str) -> Any:
    """Every address in ccxt's tree of them, with `base` for its scheme and host."""
    if isinstance(addresses, dict):
        return {key: _rebased(value, base) for key, value in addresses.items()}
    return base + urlsplit(str(addresses)).path


class CancelReply(Enum):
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


class Exchange(CcxtClient):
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

    def books(self, scope: MarketScope) -> list[Book]:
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

    async def list_book(self, book: Book, scope: MarketScope) -> Listing:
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
            raise VenueUnusable(
                f"it lists orders one market at a time; name up to {MAX_SYMBOLS} in `symbols`"
            )
        pages = [await self.list_pages(book, symbol) for symbol in symbols]
        return Listing([order for page in pages for order in page.orders], any(page.cut for page in pages))

    async def list_pages(self, book: Book, symbol: str | None) -> Listing:
        """One page. ccxt's `paginate` passes over errors and stops early, both without a word."""
        params = {**(book.where if symbol is None else {}), **book.flags}
        with _hinting(book.where):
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

    def batches(self, orders: Sequence[Order], scope: MarketScope) -> list[Batch]:
        """Requests that each cancel several of `orders`. Whatever they miss is cancelled by id."""
        return []

    async def cancel(self, order: Order) -> CancelReply:
        """Cancel one order, or raise the venue's reason."""
        try:
            await self.call(self.api.cancel_order, order.id, order.market.symbol, dict(order.book.flags))
        except ccxt.BaseError as error:
            if self.is_not_found(error):
                return CancelReply.NOT_FOUND
            raise
        return CancelReply.ACCEPTED

    def is_not_found(self, error: Exception) -> bool:
        """Whether a cancel failed because the order had already ended."""
        return isinstance(error, ccxt.OrderNotFound)

    async def cancel_unseen(self) -> int:
        """Cancel the whole account's orders without a listing, where one request can. Returns how many."""
        return 0

    async def positions(self, scope: MarketScope, symbols: Sequence[str] = ()) -> list[Position] | None:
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

    def kinds(self, scope: MarketScope) -> list[tuple[str, str | None]]:
        """The market types that the inventory allows, each with `linear`, `inverse` or None."""
        allowed = (self.api.markets[symbol] for symbol, one in self.markets.items() if scope.allows(one))
        return list(dict.fromkeys((raw["type"], raw.get("subType")) for raw in allowed))

    def _symbols(self, book: Book, scope: MarketScope) -> list[str]:
        kind = (book.where["type"], book.where.get("subType"))
        held = (self.api.markets[symbol] for symbol, one in self.markets.items() if scope.holds(one))
        return [raw["symbol"] for raw in held if (raw["type"], raw.get("subType")) == kind]


def _market(raw: Raw) -> Market:
    aliases = (raw.get(key) for key in ("id", "altname", "wsId"))
    return Market(raw["symbol"], tuple(str(alias) for alias in aliases if alias))
