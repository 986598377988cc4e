"""What ccxt's common calls get wrong or leave out on particular venues."""

from collections.abc import Iterator, Sequence
from typing import Any

import ccxt.async_support as ccxt

from killswitch.actions.venues.account import Account
from killswitch.actions.venues.exchange import Exchange, Listing, Raw, Replies, Reply
from killswitch.actions.venues.orders import Book, Market, Order, Position, Purpose, Scope


def connect(account: Account) -> Exchange:
    """The client for `account`. It sends nothing yet."""
    return _DIALECTS.get(account.ccxt, Exchange)(account)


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
        if await super().knows(name):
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
        pairs = (one for one in self.markets.values() if symbol in (one.symbol, one.symbol.replace("/", "")))
        return next(pairs, Market(symbol, () if "/" in symbol else (f"{symbol}/USD",)))

    def books(self, scope: Scope) -> list[Book]:
        return [Book()]

    async def list_book(self, book: Book, scope: Scope) -> Listing:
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

    def purpose(self, raw: Raw, book: Book) -> Purpose:
        # A bracket's stop is held out of sight, and is cancelled along with its take-profit.
        linked = raw["info"].get("order_class") in ("bracket", "oco")
        return Purpose.STOP if linked else super().purpose(raw, book)

    def batches(self, orders: Sequence[Order], scope: Scope) -> list[list[Order]]:
        return [list(orders)] if scope.whole and not self.account.keep_protective else []

    async def cancel_batch(self, orders: Sequence[Order], scope: Scope) -> Replies:
        answers = await self.call(self.api.traderPrivateDeleteV2Orders)
        accepted = {answer["id"] for answer in answers if int(answer["status"]) < 300}
        return {order: Reply.ACCEPTED for order in orders if order.id in accepted}

    def is_not_found(self, error: Exception) -> bool:
        return "40410000" in str(error) or "filled" in str(error)

    async def cancel_unseen(self) -> None:
        await self.call(self.api.traderPrivateDeleteV2Orders)

    async def positions(self, scope: Scope, symbols: Sequence[str] = ()) -> list[Position]:
        found = await self.call(self.api.traderPrivateGetV2Positions)
        return [
            Position(self.market(raw["symbol"]), raw["side"] == "long", abs(float(raw["qty"])))
            for raw in found
        ]


class Kraken(Exchange):
    """One list holds every order. Its cancel-all ignores the symbol that it is given."""

    tested = True
    burst = 30  # Ten listings: the smallest accounts may make fifteen at once.

    def is_sound(self, path: str, answer: object) -> bool:
        result = answer.get("result") if isinstance(answer, dict) else None
        return result is not None and (not path.endswith("/OpenOrders") or "open" in result)

    def books(self, scope: Scope) -> list[Book]:
        return [Book()]

    def is_cash(self, raw: Raw, book: Book) -> bool:
        return bool(raw["info"]["descr"].get("leverage", "none") == "none")

    def batches(self, orders: Sequence[Order], scope: Scope) -> list[list[Order]]:
        return [list(orders)] if self._takes_all(scope) else _portions(orders, 50)

    async def cancel_batch(self, orders: Sequence[Order], scope: Scope) -> Replies:
        if self._takes_all(scope):
            answer = await self.call(self.api.privatePostCancelAll)
        else:
            ids = [order.id for order in orders]
            answer = await self.call(self.api.privatePostCancelOrderBatch, {"orders": ids})
        if int(answer["result"]["count"]) >= len(orders):
            return dict.fromkeys(orders, Reply.ACCEPTED)
        # It answers with a count only, so ask which of them it was.
        ended = set()
        for portion in _portions(orders, 50):
            found = await self.call(self.api.fetch_orders_by_ids, [order.id for order in portion])
            ended |= {raw["id"] for raw in found if raw["status"] == "canceled"}
        return {order: Reply.ACCEPTED for order in orders if order.id in ended}

    async def cancel_unseen(self) -> None:
        await self.call(self.api.privatePostCancelAll)

    async def positions(self, scope: Scope, symbols: Sequence[str] = ()) -> list[Position]:
        return self.held(await self.call(self.api.fetch_positions))

    def _takes_all(self, scope: Scope) -> bool:
        return scope.whole and not self.account.keep_protective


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

    def books(self, scope: Scope) -> list[Book]:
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

    async def list_book(self, book: Book, scope: Scope) -> Listing:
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

    def batches(self, orders: Sequence[Order], scope: Scope) -> list[list[Order]]:
        by_symbol: dict[str, list[Order]] = {}
        for order in orders:
            if order.book.where["type"] == "swap" and not order.book.flags:
                by_symbol.setdefault(order.market.symbol, []).append(order)
        size = self.batch if self.account.keep_protective else len(orders)
        return [portion for same in by_symbol.values() for portion in _portions(same, size)]

    async def cancel_batch(self, orders: Sequence[Order], scope: Scope) -> Replies:
        symbol = orders[0].market.symbol
        if len(orders) > self.batch:
            await self.call(self.api.cancel_all_orders, symbol)
            return dict.fromkeys(orders, Reply.ACCEPTED)
        answers = await self.call(self.api.cancel_orders, [order.id for order in orders], symbol)
        accepted = {raw["id"] for raw in answers if raw["status"] == "canceled"}
        return {order: Reply.ACCEPTED for order in orders if order.id in accepted}

    def is_not_found(self, error: Exception) -> bool:
        return "-2011" in str(error)  # ccxt's class for it depends on the host name.

    async def positions(self, scope: Scope, symbols: Sequence[str] = ()) -> list[Position]:
        subs = dict.fromkeys(sub for kind, sub in self.kinds(scope) if kind in ("swap", "future"))
        found = []
        for sub in subs:
            # ccxt keeps one table of brackets for both, and only needs it for figures that we skip.
            self.api.options["leverageBrackets"] = {}
            found += await self.call(self.api.fetch_positions, None, {"subType": sub})
        return self.held(found)


_BINANCE_DEFAULTS = ("defaultType", "defaultSubType")
_DIALECTS: dict[str, type[Exchange]] = {
    "alpaca": Alpaca,
    "kraken": Kraken,
    **dict.fromkeys(("binance", "binanceusdm", "binancecoinm"), Binance),
}
