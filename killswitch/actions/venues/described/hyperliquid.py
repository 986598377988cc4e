"""Hyperliquid lists by address, for each of its exchanges. A cancel is signed with a wallet's key."""

from collections.abc import Iterable
from typing import Any

from killswitch.actions.venues.client import VenueUnusable
from killswitch.actions.venues.exchange import Exchange, Holdings, is_true
from killswitch.actions.venues.orders import Book, Cancel, Entry, MarketScope, Order, Raw

_MARKETS = ("swap", "spot", "hip3")


def _running(history: list[Raw]) -> list[Raw]:
    """The history has a row for each TWAP's start, and another for its end."""
    if not isinstance(history, list):
        raise TypeError(history)
    ended = {row.get("twapId") for row in history if row["status"]["status"] != "activated"}
    return [
        {**row["state"], "oid": row["twapId"]} for row in history if row.get("twapId") not in {*ended, None}
    ]


def _number(order: Order) -> int:
    if not order.market.known:
        raise VenueUnusable(f"{order.market_id} is in no list of markets, so it has no number to cancel by")
    return int(order.market.number)


_CANCEL = Cancel(
    "action",
    lambda orders: {"type": "cancel", "cancels": [{"a": _number(one), "o": int(one.id)} for one in orders]},
    40,
)
_END_TWAP = Cancel(
    "action", lambda orders: {"type": "twapCancel", "a": _number(orders[0]), "t": int(orders[0].id)}
)


class Described(Exchange):
    """Lists are public, so a wrong address gets an empty one and no refusal."""

    burst, gone = 600, "never placed, already canceled, or filled"
    cancels_by_market, market_needs = True, ("currencies",)
    all_books = (
        Book("orders", "info", {"type": "frontendOpenOrders"}, cancel=_CANCEL, markets=_MARKETS),
        Book(
            "twap",
            "info",
            {"type": "twapHistory"},
            _running,
            cancel=_END_TWAP,
            markets=_MARKETS,
            conditional=True,
        ),
    )
    holdings = (
        Holdings(
            Book("orders", "info", {"type": "clearinghouseState"}, "assetPositions", markets=_MARKETS),
            lambda row: (row["position"]["coin"], float(row["position"]["szi"])),
        ),
    )

    def options(self) -> dict[str, Any]:
        return {"fetchMarkets": {"hip3": {"limit": 1000}}, **super().options()}

    async def fetch_markets(self, kind: str) -> Iterable[Raw]:
        """An order names its market as the venue's own list does."""
        return [{**raw, "id": raw["info"]["name"]} for raw in await super().fetch_markets(kind)]

    async def parts(self, book: Book, scope: MarketScope) -> list[Raw]:
        if book.name == "twap":
            return [{}]
        role = await self.request("info", {"type": "userRole"})
        if role["role"] in ("agent", "missing"):
            raise VenueUnusable(
                "`wallet_address` is no account; give the account's own address, not an API wallet's"
            )
        exchanges, _ = await self.rows(Book(book.name, "publicPostInfo", {"type": "perpDexs"}))
        return [{}, *({"dex": one["name"]} for one in exchanges if one)]

    async def request(self, route: str, params: Any) -> Any:
        other = self.account.options.get("vaultAddress") or self.account.options.get("subAccountAddress")
        if route == "info":
            return await super().request(
                "publicPostInfo", {**params, "user": other or self.api.walletAddress}
            )
        if route != "action":
            return await super().request(route, params)

        def signed() -> Any:
            nonce, vault = self.api.incrementing_nonce(), self.api.format_vault_address(other)
            signature = self.api.sign_l1_action(params, nonce, vault)
            body = {"action": params, "nonce": nonce, "signature": signature}
            return self.api.privatePostExchange(body | ({"vaultAddress": other} if other else {}))

        return await self.call(signed)

    def read(self, row: Raw, book: Book) -> Entry:
        return Entry(
            row["oid"],
            row["coin"],
            row["side"] == "B",
            row["sz"],
            reduces=is_true(row.get("reduceOnly")),
            stop=str(row.get("orderType")).startswith("Stop"),
            cash=row["coin"].startswith("@") or "/" in row["coin"],
        )
