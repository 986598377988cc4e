"""Bitget has a list for each product and each type of plan order. A unified account has other lists."""

from collections.abc import Iterator

from killswitch.actions.venues.client import VenueUnusable
from killswitch.actions.venues.exchange import (
    MAX_SYMBOLS,
    Exchange,
    Holdings,
    by_cursor,
    by_id,
    by_last,
    is_true,
)
from killswitch.actions.venues.orders import Book, Entry, MarketScope, Order, Raw

_PRODUCTS = ("USDT-FUTURES", "USDC-FUTURES", "COIN-FUTURES")
_PLANS = ("normal_plan", "track_plan", "profit_loss")
_CLOSING_PLANS = ("profit_plan", "loss_plan", "moving_plan", "pos_profit", "pos_loss")
_OLDER = by_last(100, "idLessThan", "orderId")
_NINETY_DAYS = 90 * 86_400_000


def _named(order: Order) -> Raw:
    where = {
        key: value
        for key, value in order.book.params.items()
        if key in ("productType", "category", "tpslType")
    }
    return {"symbol": order.market_id, "orderId": order.id, **where}


def _plan(order: Order) -> Raw:
    where = {key: order.row[key] for key in ("symbol", "marginCoin", "planType")}
    return {**where, "productType": order.book.params["productType"], "orderIdList": [{"orderId": order.id}]}


def _book(
    name: str, listing: str, rows: str, cancel: str, *, conditional: bool = False, **params: str
) -> Book:
    how = by_id(cancel, _named)
    if "planType" in params:
        how = by_id(cancel, _plan, lambda answer: (row["orderId"] for row in answer["data"]["successList"]))
    pages = by_cursor(100, "cursor", "data.cursor") if rows == "data.list" else _OLDER
    contracts = "FUTURES" in "".join(params.values())
    markets = ("swap" if contracts else "spot",)
    return Book(
        name,
        listing,
        params,
        rows,
        None if "Strategy" in listing else pages,
        how,
        None,
        markets,
        "",
        conditional,
    )


def _books() -> Iterator[Book]:
    spot, mix, unified = "privateSpot%sV2SpotTrade%s", "privateMix%sV2MixOrder%s", "privateUta%sV3Trade%s"
    for kind in ("normal", "tpsl"):
        listing, cancel = spot % ("Get", "UnfilledOrders"), spot % ("Post", "CancelOrder")
        yield _book("spot", listing, "data", cancel, conditional=kind == "tpsl", tpslType=kind)
    listing, cancel = spot % ("Get", "CurrentPlanOrder"), spot % ("Post", "CancelPlanOrder")
    yield _book("spot", listing, "data.orderList", cancel, conditional=True)
    for name, mode in (("margin", "Crossed"), ("isolated", "Isolated")):
        listing, cancel = (
            f"privateMarginGetV2Margin{mode}OpenOrders",
            f"privateMarginPostV2Margin{mode}CancelOrder",
        )
        yield _book(name, listing, "data.orderList", cancel)
    for product in _PRODUCTS:
        name, rows = product.lower(), "data.entrustedList"
        yield _book(
            name, mix % ("Get", "OrdersPending"), rows, mix % ("Post", "CancelOrder"), productType=product
        )
        for plan in _PLANS:
            listing, cancel = mix % ("Get", "OrdersPlanPending"), mix % ("Post", "CancelPlanOrder")
            yield _book(name, listing, rows, cancel, conditional=True, productType=product, planType=plan)
    for category in ("SPOT", "MARGIN", *_PRODUCTS):
        listing, cancel = unified % ("Get", "UnfilledOrders"), unified % ("Post", "CancelOrder")
        yield _book("unified", listing, "data.list", cancel, category=category)
        for kind in ("tpsl", "trigger"):
            listing, cancel = (
                unified % ("Get", "UnfilledStrategyOrders"),
                unified % ("Post", "CancelStrategyOrder"),
            )
            yield _book("unified", listing, "data", cancel, conditional=True, category=category, type=kind)


def _position(row: Raw) -> tuple[str, float]:
    return row["symbol"], float(row["total"]) * (
        1 if row.get("holdSide", row.get("posSide")) == "long" else -1
    )


class Described(Exchange):
    """An account is classic or unified, and the other kind's routes say so."""

    burst, gone, absent = 60, "43001|40768|25204", "4008[45]|50021"
    all_books = tuple(_books())
    holdings = tuple(
        Holdings(Book(name, route, {key: product}, rows, markets=("swap",)), _position)
        for product in _PRODUCTS
        for name, route, key, rows in (
            (product.lower(), "privateMixGetV2MixPositionAllPosition", "productType", "data"),
            ("unified", "privateUtaGetV3PositionCurrentPosition", "category", "data.list"),
        )
    )

    async def parts(self, book: Book, scope: MarketScope) -> list[Raw]:
        """Margin orders are listed one market at a time. Only those with a frozen coin can have any."""
        if book.name not in ("margin", "isolated"):
            return [{}]
        assets, _ = await self.rows(
            Book(book.name, book.route.replace("OpenOrders", "AccountAssets"), rows="data")
        )
        frozen = [row for row in assets if float(row["frozen"])]
        symbols = {row["symbol"] for row in frozen if "symbol" in row}
        if coins := {row["coin"] for row in frozen if "symbol" not in row}:
            await self.markets.load("spot")
            markets = (one for one in self.markets.of(["spot"]) if scope.holds(one))
            symbols = {one.aliases[0] for one in markets if coins.intersection(one.symbol.split("/"))}
        if len(symbols) > MAX_SYMBOLS:
            raise VenueUnusable(f"it lists one market at a time; name up to {MAX_SYMBOLS} in `symbols`")
        return [
            {"symbol": one, "startTime": self.api.milliseconds() - _NINETY_DAYS} for one in sorted(symbols)
        ]

    def read(self, row: Raw, book: Book) -> Entry:
        hedged = row.get("posSide") in ("long", "short") and "one_way_mode" not in row.values()
        closes = row.get("planType") in _CLOSING_PLANS or book.params.get("type") == "tpsl"
        return Entry(
            row["orderId"],
            row["symbol"],
            row.get("side") == "buy",
            row.get("size") or row.get("qty"),
            reduces=closes or row.get("tradeSide") == "close" or is_true(row.get("reduceOnly")),
            stop=book.conditional and not hedged,
            cash="spot" in (book.name, str(book.params.get("category")).lower()),
        )
