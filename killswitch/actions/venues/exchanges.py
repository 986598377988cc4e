"""What ccxt's common calls get wrong or leave out on particular venues."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import ccxt.async_support as ccxt

from killswitch.actions.venues.client import Batch, Exchange, Listing, Raw
from killswitch.actions.venues.orders import Account, Book, Market, MarketScope, Order, Position, Purpose


def connect(account: Account) -> Exchange:
    """The client for `account`. It sends nothing yet."""
    return EXCHANGES.get(account.ccxt, Exchange)(account)


def _portions(orders: Sequence[Order], size: int) -> list[list[Order]]:
    return [list(orders[start : start + size]) for start in range(0, len(orders), size)]


class Alpaca(Exchange):
    """ccxt loads only its crypto markets, and its cancel-all ignores the symbol that it is given."""

    tested, lanes = True, 8
    burst = 20  # It allows 200 requests a minute, and ccxt's rate spends 180.
    page = 500

    def is_sound(self, path: str, answer: object) -> bool:
        return isinstance(answer, list if path.endswith(("/orders", "/positions", "/assets")) else dict)

    async def knows(self, name: str) -> bool:
        if "*" in name or await super().knows(name):  # There is no asking about a pattern of shares.
            return True
        ticker = name.upper().replace("/", "-").replace("_", "-").removesuffix("-USD")
        if not ticker.replace(".", "").isalnum():
            return False
        try:
            await self.call(self.api.traderPrivateGetV2AssetsSymbolOrAssetId, {"symbol_or_asset_id": ticker})
        except ccxt.InvalidOrder:  # ccxt's name for Alpaca's "not found".
            return False
        return True

    def market(self, symbol: str) -> Market:
        # Positions spell BTC/USD as BTCUSD. What is no pair is a share or an option.
        if pair := next((one for one in self.markets if symbol in (one, one.replace("/", ""))), None):
            return self.markets[pair]
        in_dollars = f"{symbol}/USD"  # The share BTC is a fund, and no part of the coin's market.
        return Market(symbol, () if in_dollars in self.markets or "/" in symbol else (in_dollars,))

    def books(self, scope: MarketScope) -> list[Book]:
        return [Book()]

    async def list_book(self, book: Book, scope: MarketScope) -> Listing:
        found: dict[str, Raw] = {}
        params: Raw = {"direction": "desc"}
        while True:
            page = await self.call(self.api.fetch_open_orders, None, None, self.page, params)
            seen, full = len(found), len(page) >= self.page
            found.update((raw["id"], raw) for raw in page)
            if not full or len(found) == seen:
                return Listing([self.order(raw, book) for raw in found.values()], cut=full)
            # `until` excludes its own instant, which the next order may share.
            params = {**params, "until": min(raw["timestamp"] for raw in page) + 1}

    def is_cash(self, raw: Raw, book: Book) -> bool:
        return False  # Its positions cover coins too.

    def purpose(self, raw: Raw, book: Book) -> Purpose:
        # A bracket's stop is held out of sight, and is cancelled along with its take-profit.
        linked = raw["info"].get("order_class") in ("bracket", "oco")
        return Purpose.STOP if linked else super().purpose(raw, book)

    def batches(self, orders: Sequence[Order], scope: MarketScope) -> list[Batch]:
        return [Batch(orders, self._cancel_all)] if scope.whole and not self.account.keep_protective else []

    def is_not_found(self, error: Exception) -> bool:
        return "40410000" in str(error) or "filled" in str(error)

    async def cancel_unseen(self) -> int:
        return len(await self._cancel_all(()))

    async def positions(self, scope: MarketScope, symbols: Sequence[str] = ()) -> list[Position]:
        found = await self.call(self.api.traderPrivateGetV2Positions)
        return [
            Position(self.market(raw["symbol"]), raw["side"] == "long", abs(float(raw["qty"])))
            for raw in found
        ]

    async def _cancel_all(self, _: Sequence[Order]) -> set[str]:
        answers = await self.call(self.api.traderPrivateDeleteV2Orders)
        return {answer["id"] for answer in answers if int(answer["status"]) < 300}


class Kraken(Exchange):
    """One list holds every order. Its cancel-all ignores the symbol that it is given."""

    tested = True
    burst = 30  # Ten listings: the smallest accounts may make fifteen at once.

    def is_sound(self, path: str, answer: object) -> bool:
        result = answer.get("result") if isinstance(answer, dict) else None
        return result is not None and (not path.endswith("/OpenOrders") or "open" in result)

    def books(self, scope: MarketScope) -> list[Book]:
        return [Book()]

    def is_cash(self, raw: Raw, book: Book) -> bool:
        return bool(raw["info"]["descr"].get("leverage", "none") == "none")

    def batches(self, orders: Sequence[Order], scope: MarketScope) -> list[Batch]:
        if scope.whole and not self.account.keep_protective:
            return [Batch(orders, self._cancel_all)]
        return [Batch(portion, self._cancel_some) for portion in _portions(orders, 50)]

    async def cancel_unseen(self) -> int:
        return int((await self.call(self.api.privatePostCancelAll))["result"]["count"])

    async def positions(self, scope: MarketScope, symbols: Sequence[str] = ()) -> list[Position]:
        return self.held(await self.call(self.api.fetch_positions))

    async def _cancel_all(self, orders: Sequence[Order]) -> set[str]:
        return await self._which(orders, await self.cancel_unseen())

    async def _cancel_some(self, orders: Sequence[Order]) -> set[str]:
        answer = await self.call(self.api.privatePostCancelOrderBatch, {"orders": [one.id for one in orders]})
        return await self._which(orders, int(answer["result"]["count"]))

    async def _which(self, orders: Sequence[Order], cancelled: int) -> set[str]:
        """Kraken answers with a count. When that falls short, ask which orders it means."""
        if cancelled >= len(orders):
            return {order.id for order in orders}
        found = []
        for portion in _portions(orders, 50):
            found += await self.call(self.api.fetch_orders_by_ids, [order.id for order in portion])
        return {raw["id"] for raw in found if raw["status"] == "canceled"}


class Binance(Exchange):
    """Futures keep their conditional orders in a book apart, and every cancel names a symbol."""

    tested, lanes = True, 8
    burst = 600  # Futures allow a weight of 2,400 a minute, and ccxt's rate spends 1,200.
    batch = 10

    def options(self) -> dict[str, Any]:
        # The wallet's routes need rights that a futures key lacks, and orders do not need them.
        ours = {"fetchCurrencies": False, "fetchMargins": False, "warnOnFetchOpenOrdersWithoutSymbol": False}
        # Each request names its market type. A default would turn a spot request into a futures one.
        theirs = {key: value for key, value in super().options().items() if key not in _BINANCE_DEFAULTS}
        return {**theirs, **ours}

    def enter_sandbox(self) -> None:
        self.api.enable_demo_trading(True)  # The futures testnet has closed.

    def is_sound(self, path: str, answer: object) -> bool:
        listing = path.endswith(("/openOrders", "/openAlgoOrders", "/positionRisk"))
        return isinstance(answer, list) if listing else super().is_sound(path, answer)

    def books(self, scope: MarketScope) -> list[Book]:
        # Perpetual and dated contracts share their books.
        kinds = dict.fromkeys(("swap" if kind == "future" else kind, sub) for kind, sub in self.kinds(scope))
        books = [book for kind in kinds for book in self.books_of(*kind)]
        return sorted(books, key=lambda book: not book.flags)

    def books_of(self, kind: str, sub: str | None) -> Iterator[Book]:
        where = {"type": kind, **({"subType": sub} if sub else {})}
        yield Book(where)
        if kind == "swap":
            yield Book(where, {"trigger": True})
        if kind == "spot" and "margin" in map(self.account.options.get, _BINANCE_DEFAULTS):
            yield Book({"type": "margin"}, {"marginMode": "cross"})

    async def list_book(self, book: Book, scope: MarketScope) -> Listing:
        found = await self.call(self.api.fetch_open_orders, None, None, None, {**book.where, **book.flags})
        return Listing([self.order(raw, book) for raw in found])

    def purpose(self, raw: Raw, book: Book) -> Purpose:
        info = raw["info"]
        closes = (info.get("positionSide"), raw["side"]) in (("LONG", "sell"), ("SHORT", "buy"))
        if closes or str(info.get("closePosition")).lower() == "true":
            return Purpose.PROTECT
        if info.get("positionSide") in ("LONG", "SHORT"):
            return Purpose.TRADE  # In hedge mode it adds to its own side, whatever the other holds.
        linked = int(info.get("orderListId", -1)) != -1  # Cancelling either half of an OCO ends both.
        purpose = Purpose.STOP if linked else super().purpose(raw, book)
        # No list of positions covers a margin account, so its stops get the benefit of the doubt.
        return Purpose.PROTECT if purpose is Purpose.STOP and "marginMode" in book.flags else purpose

    def batches(self, orders: Sequence[Order], scope: MarketScope) -> list[Batch]:
        by_symbol: dict[str, list[Order]] = {}
        for order in orders:
            if order.book.where["type"] == "swap" and not order.book.flags:
                by_symbol.setdefault(order.market.symbol, []).append(order)
        return [batch for same in by_symbol.values() for batch in self._batches_of_symbol(same)]

    def is_not_found(self, error: Exception) -> bool:
        return "-2011" in str(error)  # ccxt's class for it depends on the host name.

    async def positions(self, scope: MarketScope, symbols: Sequence[str] = ()) -> list[Position]:
        subs = dict.fromkeys(sub for kind, sub in self.kinds(scope) if kind in ("swap", "future"))
        found = []
        for sub in subs:
            # ccxt keeps one table of brackets for both, and only needs it for figures that we skip.
            self.api.options["leverageBrackets"] = {}
            found += await self.call(self.api.fetch_positions, None, {"subType": sub})
        return self.held(found)

    def _batches_of_symbol(self, orders: list[Order]) -> list[Batch]:
        if len(orders) > self.batch and not self.account.keep_protective:
            return [Batch(orders, self._cancel_symbol)]
        return [Batch(portion, self._cancel_some) for portion in _portions(orders, self.batch)]

    async def _cancel_symbol(self, orders: Sequence[Order]) -> set[str]:
        await self.call(self.api.cancel_all_orders, orders[0].market.symbol)
        return {order.id for order in orders}

    async def _cancel_some(self, orders: Sequence[Order]) -> set[str]:
        answers = await self.call(self.api.cancel_orders, [one.id for one in orders], orders[0].market.symbol)
        return {raw["id"] for raw in answers if raw["status"] == "canceled"}


class Bybit(Exchange):
    """It lists contracts by the coin that they settle in, and ccxt asks for USDT alone."""

    def books_of(self, kind: str, sub: str | None) -> Iterator[Book]:
        coins = {raw["settle"] for raw in self.api.markets.values() if sub and raw["subType"] == sub}
        for book in super().books_of(kind, sub):
            settled = [replace(book, where={**book.where, "settleCoin": coin}) for coin in sorted(coins)]
            yield from settled or [book]


class Okx(Exchange):
    """Every market type shares its lists, but each type of conditional order has its own."""

    def books(self, scope: MarketScope) -> list[Book]:
        kinds = ("conditional", "oco", "trigger", "move_order_stop", "iceberg", "twap")
        return [*(Book({"ordType": kind}, {"trigger": True}, 100) for kind in kinds), Book(page=100)]

    async def list_book(self, book: Book, scope: MarketScope) -> Listing:
        return await self.list_pages(book, None)


_BINANCE_DEFAULTS = ("defaultType", "defaultSubType")
EXCHANGES: dict[str, type[Exchange]] = {
    "alpaca": Alpaca,
    "kraken": Kraken,
    "bybit": Bybit,
    "okx": Okx,
    **dict.fromkeys(("binance", "binanceusdm", "binancecoinm"), Binance),
}
