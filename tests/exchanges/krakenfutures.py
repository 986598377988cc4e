"""Kraken Futures: one list, and a cancel's outcome as a word under a 200."""

import base64
import hashlib
import hmac

from tests.exchanges.stand_in import KEY, SECRET, StandIn

_TYPES = {"limit": "lmt", "stop": "stop", "trailing": "trailing_stop", "take-profit": "take_profit"}


class KrakenFutures(StandIn):
    ccxt, listing, cancels = "krakenfutures", "openorders", "cancel"

    def __init__(self):
        super().__init__()
        self.coins = {"BTC": "PF_XBTUSD", "ETH": "PF_ETHUSD", "ETHFI": "PF_ETHFIUSD"}

    def answer(self, request):
        route = request.path.rpartition("/")[2]
        if route == "instruments":
            markets = [
                {"symbol": one, "type": "flexible_futures", "tradeable": True} for one in self.coins.values()
            ]
            return _fine(instruments=markets)
        signed = hashlib.sha256(f"{request.query}/api/v3/{route}".encode()).digest()
        signature = base64.b64encode(hmac.digest(base64.b64decode(SECRET), signed, "sha512")).decode()
        if (request.headers["APIKey"], request.headers["Authent"]) != (KEY, signature):
            return 200, {"result": "error", "error": "authenticationError"}
        return self._private(route, request.params)

    def _private(self, route, params):
        match route:
            case "openorders":
                return _fine(openOrders=[_order(one) for one in self.resting()])
            case "cancelallorders":
                ended = [{"order_id": one.id} for one in self.resting() if self.cancel(one)]
                return _fine(cancelStatus={"status": "cancelled", "cancelledOrders": ended})
            case "cancelorder" if (end := self.outcome(self.orders[params["order_id"]])) == "refused":
                return 200, {"result": "error", "error": "invalidArgument"}
            case "cancelorder":
                return _fine(
                    cancelStatus={"status": end.replace("gone", "notFound"), "order_id": params["order_id"]}
                )
        rows = [
            {"symbol": one, "side": "long" if n > 0 else "short", "size": abs(n)}
            for one, n in self.positions.items()
        ]
        return _fine(openPositions=rows) if route == "openpositions" else None


def _fine(**fields):
    return 200, {"result": "success", **fields}


def _order(order):
    terms = {
        "side": order.side,
        "orderType": _TYPES[order.kind],
        "unfilledSize": order.size,
        "reduceOnly": False,
    }
    return {"order_id": order.id, "symbol": order.symbol, **terms, **order.extra}
