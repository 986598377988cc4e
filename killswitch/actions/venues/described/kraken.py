"""Kraken's spot and margin orders are in one list, which is not paged."""

from collections.abc import Sequence

from killswitch.actions.venues.exchange import Batch, Exchange, Holdings, by_id, portions
from killswitch.actions.venues.orders import Book, Entry, MarketScope, Order, Raw


def _rows(table: Raw) -> list[Raw]:
    return [{**table[key], "id": key} for key in table]


class Described(Exchange):
    """Its cancel-all takes every symbol."""

    lanes, dated = 1, False
    burst = 30  # Ten listings: the smallest accounts may make fifteen at once.
    gone, market_needs = "Unknown order", ("currencies",)
    all_books = (
        Book(
            "orders",
            "privatePostOpenOrders",
            rows=lambda answer: _rows(answer["result"]["open"]),
            cancel=by_id("privatePostCancelOrder", lambda order: {"txid": order.id}),
        ),
    )
    holdings = (
        Holdings(
            Book(
                "orders", "privatePostOpenPositions", {"docalcs": "true", "consolidation": "market"}, "result"
            ),
            lambda row: (row["pair"], float(row["vol"]) * (1 if row["type"] == "buy" else -1)),
        ),
    )

    def read(self, row: Raw, book: Book) -> Entry:
        said = row["descr"]
        return Entry(
            row["id"],
            said["pair"],
            said["type"] == "buy",
            float(row["vol"]) - float(row["vol_exec"]),
            reduces=bool(row.get("reduce_only")),
            stop="stop" in said["ordertype"],
            cash=said.get("leverage", "none") == "none",
        )

    def batches(self, orders: Sequence[Order], scope: MarketScope) -> list[Batch]:
        if self.may_cancel_all(scope):
            return [Batch(orders, self._cancel_all)]
        return [Batch(portion, self._cancel_batch) for portion in portions(orders, 50)]

    async def cancel_unseen(self) -> int:
        return int((await self.request("privatePostCancelAll", {}))["result"]["count"])

    async def _cancel_all(self, orders: Sequence[Order]) -> set[str]:
        return await self._which(orders, await self.cancel_unseen())

    async def _cancel_batch(self, orders: Sequence[Order]) -> set[str]:
        answer = await self.request("privatePostCancelOrderBatch", {"orders": [one.id for one in orders]})
        return await self._which(orders, int(answer["result"]["count"]))

    async def _which(self, orders: Sequence[Order], cancelled: int) -> set[str]:
        """Kraken answers with a count. When that falls short, ask which orders it means."""
        if cancelled >= len(orders):
            return {order.id for order in orders}
        found = []
        for portion in portions(orders, 50):
            answer = await self.request(
                "privatePostQueryOrders", {"txid": ",".join(one.id for one in portion)}
            )
            found += _rows(answer["result"])
        return {row["id"] for row in found if row["status"] == "canceled"}
