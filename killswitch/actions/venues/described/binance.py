"""Binance keeps a list for each type of account, and others for conditional and timed orders."""

from collections.abc import Sequence
from typing import Any

from ccxt.base import errors

from killswitch.actions.venues.client import may_pass
from killswitch.actions.venues.exchange import Exchange, Holdings, by_id, is_true
from killswitch.actions.venues.orders import Account, Book, Cancel, Entry, MarketScope, Raw

_ENABLED = {
    **dict.fromkeys(("margin", "isolated"), "isMarginEnabled"),
    **dict.fromkeys(("usdm", "coinm"), "isFutureEnabled"),
    "options": "isOptionsEnabled",
    "portfolio": "isPortfolioMarginRetailEnabled",
}
_BOOKS_OF = {"binanceus": ("spot",), "binanceusdm": ("usdm",), "binancecoinm": ("coinm",)}
_PAIRS = Book("isolated", "sapiGetMarginIsolatedAccount", rows="assets")


def _book(
    name: str, kind: str, listing: str, cancel: str, key: str = "orderId", clear: str = "", **params: str
) -> Book:
    return Book(
        name,
        listing,
        params,
        "orders" if listing.startswith("sapiGetAlgo") else "",
        cancel=by_id(cancel, lambda order: {"symbol": order.market_id, key: order.id, **params}),
        clear=Cancel(clear, lambda orders: {"symbol": orders[0].market_id, **params}) if clear else None,
        markets=(kind,) if kind else (),
        series=listing,
        conditional=key != "orderId",
    )


def _holdings(name: str, kind: str, route: str) -> Holdings:
    return Holdings(
        Book(name, route, markets=(kind,)), lambda row: (row["symbol"], float(row["positionAmt"]))
    )


class Described(Exchange):
    """Every cancel names a symbol, so there is none for the whole account."""

    burst = 1500  # Each type of account has a limit of its own. The lowest is 2,400 a minute.
    gone, absent = "-2011|-2013", r"-3003\b|-11001"
    all_books = (
        _book("spot", "spot", "privateGetOpenOrders", "privateDeleteOrder", clear="privateDeleteOpenOrders"),
        _book("spot", "spot", "sapiGetAlgoSpotOpenOrders", "sapiDeleteAlgoSpotOrder", "algoId"),
        _book("margin", "spot", "sapiGetMarginOpenOrders", "sapiDeleteMarginOrder"),
        _book("isolated", "spot", "sapiGetMarginOpenOrders", "sapiDeleteMarginOrder", isIsolated="TRUE"),
        _book(
            "usdm",
            "linear",
            "fapiPrivateGetOpenOrders",
            "fapiPrivateDeleteOrder",
            clear="fapiPrivateDeleteAllOpenOrders",
        ),
        _book("usdm", "linear", "fapiPrivateGetOpenAlgoOrders", "fapiPrivateDeleteAlgoOrder", "algoId"),
        _book("usdm", "linear", "sapiGetAlgoFuturesOpenOrders", "sapiDeleteAlgoFuturesOrder", "algoId"),
        _book(
            "coinm",
            "inverse",
            "dapiPrivateGetOpenOrders",
            "dapiPrivateDeleteOrder",
            clear="dapiPrivateDeleteAllOpenOrders",
        ),
        _book("coinm", "inverse", "dapiPrivateGetOpenAlgoOrders", "dapiPrivateDeleteAlgoOrder", "algoId"),
        _book("options", "option", "eapiPrivateGetOpenOrders", "eapiPrivateDeleteOrder"),
        _book("stocks", "", "sapiGetEquityOrderOpenOrders", "sapiPostEquityOrderCancel"),
        _book("portfolio", "spot", "papiGetMarginOpenOrders", "papiDeleteMarginOrder"),
        _book("portfolio", "linear", "papiGetUmOpenOrders", "papiDeleteUmOrder"),
        _book("portfolio", "linear", "papiGetUmAlgoOpenAlgoOrders", "papiDeleteUmAlgoOrder", "algoId"),
        _book("portfolio", "inverse", "papiGetCmOpenOrders", "papiDeleteCmOrder"),
        _book(
            "portfolio",
            "inverse",
            "papiGetCmConditionalOpenOrders",
            "papiDeleteCmConditionalOrder",
            "strategyId",
        ),
    )
    holdings = (
        _holdings("usdm", "linear", "fapiPrivateV3GetPositionRisk"),
        _holdings("coinm", "inverse", "dapiPrivateGetPositionRisk"),
        _holdings("portfolio", "linear", "papiGetUmPositionRisk"),
        _holdings("portfolio", "inverse", "papiGetCmPositionRisk"),
    )

    def __init__(self, account: Account) -> None:
        super().__init__(account)
        self._handle_errors, self.api.handle_errors = self.api.handle_errors, self._refuse

    def _refuse(self, *arguments: object) -> None:
        """Once any request has succeeded, ccxt takes a key's lack of a right for a ban that will pass."""
        self.api.options["hasAlreadyAuthenticatedSuccessfully"] = False
        self._handle_errors(*arguments)

    def options(self) -> dict[str, Any]:
        return {**super().options(), "fetchMargins": False}

    def enter_sandbox(self) -> None:
        self.api.enable_demo_trading(True)  # The futures testnet has closed.

    def offered(self) -> Sequence[Book]:
        """The practice service and Binance.US have none of the wallet's routes."""
        names = _BOOKS_OF.get(self.account.ccxt)
        if names and any(map(self.account.options.get, ("papi", "portfolioMargin"))):
            names = ("portfolio",)
        books = [book for book in self.all_books if not names or book.name in names]
        if self.account.sandbox or self.account.ccxt == "binanceus":
            return [book for book in books if not book.route.startswith(("sapi", "papi", "eapi"))]
        return books

    async def parts(self, book: Book, scope: MarketScope) -> list[Raw]:
        if book.name != "isolated":
            return [{}]
        return [{"symbol": row["symbol"]} for row in (await self.rows(_PAIRS))[0]]

    async def is_absent(self, book: Book, error: Exception) -> bool:
        if await super().is_absent(book, error):
            return True
        if book.name not in _ENABLED or may_pass(error):
            return False
        try:
            return (await self.request("sapiGetAccountInfo", {})).get(_ENABLED[book.name]) is False
        except errors.BaseError:
            return False

    def read(self, row: Raw, book: Book) -> Entry:
        kind = str(row.get("orderType") or row.get("strategyType") or row.get("type"))
        sides = row.get("positionSide"), row["side"]
        linked = int(row.get("orderListId", -1)) != -1  # Cancelling either half of an OCO ends both.
        return Entry(
            row.get("algoId") or row.get("strategyId" if book.conditional else "orderId"),
            row["symbol"],
            row["side"] == "BUY",
            row.get("origQty") or row.get("quantity"),
            reduces=sides in (("LONG", "SELL"), ("SHORT", "BUY"))
            or any(is_true(row.get(key)) for key in ("reduceOnly", "closePosition")),
            # In hedge mode an order adds to its own side, whatever the other holds.
            stop=("STOP" in kind or linked) and sides[0] not in ("LONG", "SHORT"),
            cash=book.name == "spot",
        )
