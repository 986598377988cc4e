"""Bybit lists each category apart, and linear contracts by the coin that they settle in."""

from killswitch.actions.venues.exchange import Exchange, Holdings, by_cursor, by_id, is_true
from killswitch.actions.venues.orders import Book, Entry, Order, Raw

_CONTRACTS: tuple[tuple[str, Raw], ...] = (
    ("linear", {"settleCoin": "USDT"}),
    ("linear", {"settleCoin": "USDC"}),
    ("inverse", {}),
    ("option", {}),
)
_STOPS = (
    "Stop",
    "StopLoss",
    "PartialStopLoss",
    "TrailingStop",
    "tpslOrder",
    "OcoOrder",
    "BidirectionalTpslOrder",
)
_FILTERS = {"tpslOrder": "tpslOrder", "Stop": "StopOrder"}


def _cancel(order: Order) -> Raw:
    """A spot order is found only under its own filter."""
    body = {"category": order.book.name, "symbol": order.market_id, "orderId": order.id}
    if order.book.name != "spot":
        return body
    return {**body, "orderFilter": _FILTERS.get(order.row.get("stopOrderType", ""), "Order")}


def _book(route: str, size: int, category: str, params: Raw) -> Book:
    return Book(
        category,
        route,
        {"category": category, **params},
        "result.list",
        by_cursor(size, "cursor", "result.nextPageCursor"),
        by_id("privatePostV5OrderCancel", _cancel),
        markets=(category,),
        conditional="orderFilter" in params,
    )


class Described(Exchange):
    """With no filter, a unified account's list has every kind of order, but a classic one's lacks two."""

    burst, gone = 100, "110001|170213"
    all_books = (
        *(
            _book("privateGetV5OrderRealtime", 50, "spot", {"orderFilter": kind})
            for kind in _FILTERS.values()
        ),
        *(_book("privateGetV5OrderRealtime", 50, *where) for where in (("spot", {}), *_CONTRACTS)),
    )
    holdings = tuple(
        Holdings(
            _book("privateGetV5PositionList", 200, *where),
            lambda row: (row["symbol"], float(row["size"]) * (1 if row["side"] == "Buy" else -1)),
        )
        for where in _CONTRACTS
    )

    def read(self, row: Raw, book: Book) -> Entry:
        sides = int(row.get("positionIdx") or 0), row["side"]
        closes = sides in ((1, "Sell"), (2, "Buy")) or is_true(row.get("closeOnTrigger"))
        return Entry(
            row["orderId"],
            row["symbol"],
            row["side"] == "Buy",
            row.get("qty"),
            reduces=closes or is_true(row.get("reduceOnly")),
            stop=row.get("stopOrderType") in _STOPS and not sides[0],
            cash=book.name == "spot" and row.get("isLeverage") != "1",
        )
