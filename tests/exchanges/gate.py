"""Gate: spot orders grouped by pair, a list for each settle coin, and others for triggers and algo orders."""

import hashlib
import hmac

from tests.exchanges.stand_in import KEY, SECRET, StandIn

_CONTRACTS = ("futures/usdt", "futures/btc", "delivery/usdt")
_REPLIES = {
    "gone": (404, {"label": "ORDER_NOT_FOUND", "message": "x"}),
    "refused": (400, {"label": "INVALID_ARGUMENT", "message": "x"}),
}


class Gate(StandIn):
    """`book` is the route of a list, or for spot orders their account. It has no USD1 account."""

    ccxt, listing, cancels = "gate", "GET .*futures/usdt/orders", "DELETE"
    every_kind = tuple(
        {"book": book}
        for book in (
            *("spot", "margin", "unified", "spot/price_orders", "spot/pov_orders", "options/orders"),
            *(f"{product}/{orders}" for product in _CONTRACTS for orders in ("orders", "price_orders")),
            *(f"futures/usdt/autoorder/v1/{kind}" for kind in ("trail", "chase")),
        )
    )

    def __init__(self):
        super().__init__()
        self.coins = {coin: f"{coin}_USDT" for coin in ("BTC", "ETH", "ETHFI")}

    def answer(self, request):
        route = request.path.removeprefix("/api/v4/")
        if route.endswith(("currency_pairs", "contracts", "underlyings")):
            wanted = route in ("spot/currency_pairs", "futures/usdt/contracts")
            return 200, [{"id": one, "name": one, "type": "direct"} for one in self.coins.values() if wanted]
        stamp, body = request.headers["Timestamp"], hashlib.sha512(request.body.encode()).hexdigest()
        signed = "\n".join((request.method, request.path, request.query, body, stamp)).encode()
        if (request.headers["KEY"], request.headers["SIGN"]) != (
            KEY,
            hmac.new(SECRET.encode(), signed, "sha512").hexdigest(),
        ):
            return 401, {"label": "INVALID_SIGNATURE", "message": "Signature mismatch"}
        if not self.is_timely(int(stamp) * 1000, 60, 60):
            return 403, {
                "label": "REQUEST_EXPIRED",
                "message": "gap between request Timestamp and server time",
            }
        if "usd1" in route:
            return 400, {"label": "USER_NOT_FOUND", "message": "please transfer funds first"}
        return (
            self._list(route, request.params)
            if request.method == "GET"
            else self._cancel(route, request.params)
        )

    def _list(self, route, params):
        if route.endswith("positions"):
            return 200, [
                {"contract": one, "size": n}
                for one, n in self.positions.items()
                if route.startswith("futures/usdt")
            ]
        book = params["account"] if route == "spot/open_orders" else route.removesuffix("/list")
        start = int(params.get("offset", 0)) + 100 * (
            int(params.get("page") or params.get("page_num", 1)) - 1
        )
        rows = [_order(one) for one in self.newest(lambda one: _book(one) == book)]
        if route == "spot/open_orders":
            pairs = {
                row["currency_pair"]: [one for one in rows if one["currency_pair"] == row["currency_pair"]]
                for row in rows
            }
            return 200, [
                {"currency_pair": pair, "total": len(own), "orders": own[start : start + 100]}
                for pair, own in pairs.items()
            ]
        return 200, {"orders": rows[start : start + 100]} if route.endswith("/list") else rows[
            start : start + 100
        ]

    def _cancel(self, route, params):
        book, _, last = route.rpartition("/")
        order = self.orders[str(params["id"]) if last == "stop" else last]
        found = _book(order) == (params["account"] if book == "spot/orders" else book)
        return _REPLIES.get(self.outcome(order if found else None), (200, {"id": order.id}))


def _book(order):
    return order.book or f"futures/usdt/{'orders' if order.kind == 'limit' else 'price_orders'}"


def _order(order):
    book, signed = _book(order), order.size * (1 if order.side == "buy" else -1)
    spot = {"currency_pair": order.symbol, "side": order.side, "amount": str(order.size), "account": book}
    contract = {"contract": order.symbol, "size": signed, "amount": str(signed), **order.extra}
    if book == "spot/price_orders":
        rule = "<=" if order.kind == "stop" else ">="
        return {
            "id": int(order.id),
            "market": order.symbol,
            "put": {**spot, "account": "normal"},
            "trigger": {"rule": rule},
        }
    if "/" not in book or book.startswith("spot"):
        return {"id": order.id, **spot}
    return {"id": int(order.id), **({"initial": contract} if book.endswith("price_orders") else contract)}
