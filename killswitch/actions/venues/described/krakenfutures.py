"""Kraken Futures has one list, which is not paged."""

from collections.abc import Sequence

from killswitch.actions.venues.exchange import Batch, Exchange, Holdings, by_id, is_true
from killswitch.actions.venues.orders import Book, Entry, MarketScope, Order, Raw


def _accepted(answer: Raw) -> list[str]:
    said = answer["cancelStatus"]
    return [said["order_id"]] if said["status"] == "cancelled" else []


class Described(Exchange):
    """Its cancel-all takes every symbol."""

    burst, dated, gone = 20, False, "notFound|filled"
    all_books = (
        Book(
            "orders",
            "privateGetOpenorders",
            rows="openOrders",
            cancel=by_id("privatePostCancelorder", lambda order: {"order_id": order.id}, _accepted),
        ),
    )
    holdings = (
        Holdings(
            Book("orders", "privateGetOpenpositions", rows="openPositions"),
            lambda row: (row["symbol"].upper(), float(row["size"]) * (1 if row["side"] == "long" else -1)),
        ),
    )

    def read(self, row: Raw, book: Book) -> Entry:
        reduces, stop = is_true(row.get("reduceOnly")), row["orderType"] in ("stop", "stp", "trailing_stop")
        return Entry(
            row["order_id"],
            row["symbol"].upper(),
            row["side"] == "buy",
            row.get("unfilledSize"),
            reduces,
            stop,
        )

    def batches(self, orders: Sequence[Order], scope: MarketScope) -> list[Batch]:
        return [Batch(orders, self._cancel_all)] if self.may_cancel_all(scope) else []

    async def cancel_unseen(self) -> int:
        return len(await self._cancel_all(()))

    async def _cancel_all(self, _: Sequence[Order]) -> set[str]:
        answer = await self.request("privatePostCancelallorders", {})
        return {one["order_id"] for one in answer["cancelStatus"]["cancelledOrders"]}
