"""On OKX every type of market shares its lists, but each type of algo order has its own."""

from killswitch.actions.venues.exchange import Exchange, Holdings, by_last, is_true
from killswitch.actions.venues.orders import Book, Cancel, Entry, Raw

_MARKETS = ("spot", "swap", "future", "option")
_ALGOS = ("conditional", "oco", "trigger", "move_order_stop", "iceberg", "twap", "chase")


def _book(listing: str, cancel: str, key: str, size: int, **params: str) -> Book:
    return Book(
        "algo" if params else "orders",
        listing,
        params,
        "data",
        by_last(100, "after", key),
        Cancel(
            cancel,
            lambda orders: [{"instId": order.market_id, key: order.id} for order in orders],
            size,
            lambda answer: (row[key] for row in answer["data"] if row["sCode"] == "0"),
        ),
        markets=_MARKETS,
        conditional=bool(params),
    )


def _position(row: Raw) -> tuple[str, float]:
    """A margin position's size does not say which side it is on."""
    size = 0.0 if row["instType"] == "MARGIN" else float(row["pos"] or 0)
    return row["instId"], -size if row["posSide"] == "short" else size


class Described(Exchange):
    """A regional site refuses the types of algo order that it does not have."""

    burst = 18  # Each list may be asked for 20 times in two seconds.
    gone, absent = r'"5140[012]"', r"51000.*ordType"
    all_books = (
        _book("privateGetTradeOrdersPending", "privatePostTradeCancelBatchOrders", "ordId", 20),
        *(
            _book(
                "privateGetTradeOrdersAlgoPending", "privatePostTradeCancelAlgos", "algoId", 10, ordType=kind
            )
            for kind in _ALGOS
        ),
    )
    holdings = (
        Holdings(Book("algo", "privateGetAccountPositions", rows="data", markets=_MARKETS), _position),
    )

    def read(self, row: Raw, book: Book) -> Entry:
        kind, sides = row["ordType"], (row.get("posSide"), row["side"])
        closes = sides in (("long", "sell"), ("short", "buy")) or row.get("closeFraction") == "1"
        stop = kind in ("trigger", "move_order_stop") or (book.conditional and bool(row.get("slTriggerPx")))
        return Entry(
            row["algoId" if book.conditional else "ordId"],
            row["instId"],
            row["side"] == "buy",
            row.get("sz"),
            reduces=closes or is_true(row.get("reduceOnly")),
            stop=stop and sides[0] not in ("long", "short"),
            cash=row.get("tdMode") == "cash",
        )
