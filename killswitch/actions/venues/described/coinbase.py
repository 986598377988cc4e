"""Coinbase Advanced Trade lists its orders by status. One that it has accepted need not be open yet."""

from collections.abc import Collection, Sequence

from killswitch.actions.venues.exchange import Exchange, Holdings
from killswitch.actions.venues.orders import Book, Cancel, Entry, Pages, Position, Raw

_PAGES = Pages(1000, "cursor", lambda answer, _, __: answer["has_next"] and (answer["cursor"] or "none"))
_CANCEL = Cancel(
    "v3PrivatePostBrokerageOrdersBatchCancel",
    lambda orders: {"order_ids": [order.id for order in orders]},
    100,
    lambda answer: (row["order_id"] for row in answer["results"] if row["success"]),
)


class Described(Exchange):
    """It refuses OPEN together with another status, so each is asked for by itself."""

    burst, gone = 20, "UNKNOWN_CANCEL_ORDER|DUPLICATE_CANCEL_REQUEST|ORDER_IS_FULLY_FILLED"
    all_books = tuple(
        Book(
            "orders",
            "v3PrivateGetBrokerageOrdersHistoricalBatch",
            {"order_status": status},
            "orders",
            _PAGES,
            _CANCEL,
            conditional=status != "OPEN",
        )
        for status in ("PENDING", "QUEUED", "CANCEL_QUEUED", "OPEN")
    )
    holdings = (
        Holdings(
            Book("orders", "v3PrivateGetBrokerageCfmPositions", rows="positions"),
            lambda row: (
                row["product_id"],
                float(row["number_of_contracts"]) * (1 if row["side"] == "LONG" else -1),
            ),
        ),
    )

    async def positions(self, names: Collection[str], symbols: Sequence[str] = ()) -> list[Position] | None:
        """An account with no futures is refused this list, so it is asked for only to judge a stop."""
        return await super().positions(names) if symbols else None

    def read(self, row: Raw, book: Book) -> Entry:
        ((kind, terms),) = row["order_configuration"].items()
        return Entry(
            row["order_id"],
            row["product_id"],
            row["side"] == "BUY",
            terms.get("base_size"),
            reduces=terms.get("reduce_only") is True,
            stop="stop" in kind or "bracket" in kind,
            cash=row["product_type"] == "SPOT",
            cancelling=row["status"] == "CANCEL_QUEUED",
        )
