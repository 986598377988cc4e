"""Gate has a list for each product and each coin that contracts settle in, and another for its triggers."""

from collections.abc import Iterator, Sequence
from typing import Any

from killswitch.actions.venues.exchange import Exchange, Holdings, by_id, is_true
from killswitch.actions.venues.orders import Book, Entry, Pages, Raw

_PAGE = 100
_OFFSET = Pages(_PAGE, "offset", lambda _, rows, page: len(rows) >= _PAGE and page * _PAGE)
_OPEN = {"status": "open"}
_SETTLES = ("usdt", "btc", "usd1")
_CONTRACTS = (*(("Futures", "swap", settle) for settle in _SETTLES), ("Delivery", "future", "usdt"))


def _spot(name: str, account: str) -> Book:
    """Each page has up to a hundred orders of every pair."""
    return Book(
        name,
        "privateSpotGetOpenOrders",
        {"account": account},
        lambda answer: [order for pair in _listed(answer) for order in pair["orders"]],
        Pages(
            _PAGE,
            "page",
            lambda answer, _, page: any(len(pair["orders"]) >= _PAGE for pair in answer) and page + 1,
        ),
        by_id(
            "privateSpotDeleteOrdersOrderId",
            lambda order: {
                "order_id": order.id,
                "currency_pair": order.market_id,
                "account": order.row["account"],
            },
        ),
        markets=("spot",),
    )


def _listed(answer: object) -> list[Raw]:
    if not isinstance(answer, list):
        raise TypeError(answer)
    return answer


def _book(name: str, kind: str, route: str, pages: Pages, **params: str) -> Book:
    cancel = by_id(f"{route % 'Delete'}OrderId", lambda order: {"order_id": order.id, **params})
    return Book(
        name,
        route % "Get",
        _OPEN | params,
        "",
        pages,
        cancel,
        None,
        (kind,),
        route,
        "Price" in route or "Pov" in route,
    )


def _algo(settle: str, kind: str) -> Book:
    route = f"privateFutures%sSettleAutoorderV1{kind}%s"
    return Book(
        f"algo-{settle}",
        route % ("Get", "List"),
        {"settle": settle, "is_finished": "false", "sort_by": 1},
        lambda answer: answer.get("data", answer)["orders"],
        Pages(_PAGE, "page_num", _next_number, "page_size"),
        by_id(route % ("Post", "Stop"), lambda order: {"settle": settle, "id": order.row["id"]}),
        markets=("swap",),
        series=kind,
        conditional=True,
    )


def _next_number(_: object, rows: list[Raw], page: int) -> int:
    return page + 1 if len(rows) >= _PAGE else 0


def _books() -> Iterator[Book]:
    yield _book("algo-spot", "spot", "privateSpot%sPovOrders", Pages(_PAGE, "page", _next_number))
    yield from (_algo(settle, kind) for settle in _SETTLES for kind in ("Trail", "Chase"))
    yield from (_spot("spot", "spot"), _spot("margin", "margin"), _spot("unified", "unified"))
    yield _book("spot", "spot", "privateSpot%sPriceOrders", _OFFSET)
    yield _book("options", "option", "privateOptions%sOrders", _OFFSET)
    for product, kind, settle in _CONTRACTS:
        for orders in ("Orders", "PriceOrders"):
            yield _book(
                f"{product.lower()}-{settle}",
                kind,
                f"private{product}%sSettle{orders}",
                _OFFSET,
                settle=settle,
            )


class Described(Exchange):
    """A product's account exists only once something has been paid into it."""

    burst, gone, absent = 100, "ORDER_NOT_FOUND|ORDER_CLOSED|ORDER_FINISHED", "USER_NOT_FOUND"
    all_books = tuple(_books())
    holdings = tuple(
        Holdings(
            Book(
                f"{product.lower()}-{settle}",
                f"private{product}GetSettlePositions",
                {"settle": settle},
                markets=(kind,),
            ),
            lambda row: (row["contract"], float(row["size"])),
        )
        for product, kind, settle in _CONTRACTS
    )

    def options(self) -> dict[str, Any]:
        return {"swap": {"fetchMarkets": {"settlementCurrencies": list(_SETTLES)}}, **super().options()}

    def offered(self) -> Sequence[Book]:
        return [book for book in self.all_books if self.api.has[book.markets[0]]]

    def read(self, row: Raw, book: Book) -> Entry:
        if book.name.startswith("algo"):
            buys = row["side"] == "buy" if "side" in row else float(row["amount"]) > 0
            market = row.get("contract") or row["currency_pair"]
            return Entry(
                row["id"],
                market,
                buys,
                row["amount"],
                is_true(row.get("reduce_only")),
                book.series == "Trail",
            )
        if book.markets == ("spot",):
            terms, market = row.get("put", row), row.get("market") or row["currency_pair"]
            falls = book.conditional and row["trigger"]["rule"] == "<="
            return Entry(
                row["id"],
                market,
                terms["side"] == "buy",
                stop=falls,
                cash=terms["account"] in ("spot", "normal"),
            )
        terms = row.get("initial", row)
        reduces = any(
            is_true(terms.get(key)) for key in ("is_reduce_only", "reduce_only", "is_close", "close")
        )
        return Entry(
            row["id"], terms["contract"], float(terms["size"]) > 0, terms["size"], reduces, book.conditional
        )
