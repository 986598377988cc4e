"""Binance's USD-M futures: conditional orders in a book apart, and every cancel by symbol.

It has the spot and cross-margin order routes too, for the `binance` client that covers all three.
"""

import hmac
import json

from tests.exchanges.stand_in import KEY, SECRET, StandIn

_TYPES = {"stop": "STOP_MARKET", "trailing": "TRAILING_STOP_MARKET", "take-profit": "TAKE_PROFIT_MARKET"}
_ROOTS = {"/fapi/v1/": "futures", "/fapi/v3/": "futures", "/api/v3/": "spot", "/sapi/v1/margin/": "margin"}
_UNKNOWN = {"code": -2011, "msg": "Unknown order sent."}


class Binance(StandIn):
    """`place(account="spot")` or `"margin"` rests an order outside futures."""

    ccxt = "binanceusdm"
    listing = "GET .*/openOrders"
    cancels = "DELETE"

    def __init__(self):
        super().__init__()
        self.coins = {coin: f"{coin}USDT" for coin in ("BTC", "ETH", "ETHFI", "1000PEPE")}

    def new_id(self, number):
        return str(number)

    def answer(self, request):
        root, _, route = request.path.rpartition("/")
        if (account := _ROOTS.get(root + "/")) is None:
            return None
        if route == "exchangeInfo":
            return 200, {"symbols": [_market(coin, account) for coin in self.coins]}
        signed, _, signature = request.query.rpartition("&signature=")
        if request.headers["X-MBX-APIKEY"] != KEY:
            return 401, {"code": -2015, "msg": "Invalid API-key, IP, or permissions for action."}
        if signature != hmac.new(SECRET.encode(), signed.encode(), "sha256").hexdigest():
            return 400, {"code": -1022, "msg": "Signature for this request is not valid."}
        book = self._book(account, "algo" in route.lower(), request.params.get("symbol"))
        return self._private(f"{request.method} {route}", request.params, book)

    def _book(self, account, algo, symbol):
        here = (one for one in self.resting() if one.extra.get("account", "futures") == account)
        return {one.id: one for one in here if _is_algo(one) == algo and symbol in (None, one.symbol)}

    def _private(self, route, params, book):
        match route:
            case "GET openOrders" | "GET openAlgoOrders":
                return 200, [_order(order) for order in book.values()]
            case "GET positionRisk":
                return 200, [_position(symbol, size) for symbol, size in self.positions.items()]
            case "GET leverageBracket":
                return 200, []
            case "DELETE order" | "DELETE algoOrder":
                answer = self._cancel_one(book.get(params.get("orderId") or params["algoId"]))
                return 400 if "code" in answer else 200, answer
            case "DELETE batchOrders" if len(ids := json.loads(params["orderidlist"])) <= 10:
                return 200, [self._cancel_one(book.get(str(one))) for one in ids]
            case "DELETE allOpenOrders" if "symbol" in params:
                for order in book.values():
                    self.cancel(order)
                return 200, {"code": 200, "msg": "The operation of cancel all open order is done."}
        return None

    def _cancel_one(self, order):
        if self.cancel(order):
            return {**_order(order), "status": "CANCELED"}
        return {"code": -1102, "msg": "Cancel rejected."} if order and order.status == "open" else _UNKNOWN


def _is_algo(order):
    return order.kind != "limit" and "account" not in order.extra


def _market(coin, account):
    market = {"symbol": f"{coin}USDT", "baseAsset": coin, "quoteAsset": "USDT", "status": "TRADING"}
    contract = {"contractType": "PERPETUAL", "marginAsset": "USDT", "deliveryDate": 4133404800000}
    return market | contract if account == "futures" else market


def _order(order):
    common = {
        "symbol": order.symbol,
        "side": order.side.upper(),
        "price": "100",
        "time": int(order.at * 1000),
    }
    plain = {"orderId": int(order.id), "status": "NEW", "origQty": "1", "executedQty": "0"}
    if "account" in order.extra:
        kind = "STOP_LOSS_LIMIT" if order.kind == "stop" else "LIMIT"
        return {**common, **plain, "type": kind, "orderListId": -1, **order.extra}
    common |= {"positionSide": "BOTH", "reduceOnly": False, "closePosition": False, **order.extra}
    if _is_algo(order):
        algo = {"algoId": int(order.id), "algoType": "CONDITIONAL", "algoStatus": "NEW", "quantity": "1"}
        return {**common, **algo, "orderType": _TYPES[order.kind], "triggerPrice": "90"}
    return {**common, **plain, "type": "LIMIT", "origType": "LIMIT", "stopPrice": "0"}


def _position(symbol, size):
    prices = {"entryPrice": "100", "markPrice": "100", "liquidationPrice": "0", "unRealizedProfit": "0"}
    margins = {"isolatedMargin": "0", "initialMargin": "10", "maintMargin": "1", "positionSide": "BOTH"}
    return {"symbol": symbol, "positionAmt": str(size), "notional": str(size * 100), **prices, **margins}
