"""Kraken's spot API: its own names for coins, signed bodies, rising nonces, and errors under a 200."""

import base64
import hashlib
import hmac

from tests.exchanges.stand_in import KEY, SECRET, StandIn

_TYPES = {"limit": "limit", "stop": "stop-loss", "trailing": "trailing-stop", "take-profit": "take-profit"}
_STATUSES = {"open": "open", "cancelling": "open", "cancelled": "canceled", "filled": "closed"}
_ASSETS = {"XXBT": "XBT", "XETH": "ETH", "ETHFI": "ETHFI", "ZUSD": "USD"}
_PAIRS = {"XBTUSD": ("XXBTZUSD", "XXBT"), "ETHUSD": ("XETHZUSD", "XETH"), "ETHFIUSD": ("ETHFIUSD", "ETHFI")}


class Kraken(StandIn):
    ccxt = "kraken"
    listing = "OpenOrders"
    cancels = "Cancel"

    def __init__(self):
        super().__init__()
        self.coins = {"BTC": "XBTUSD", "ETH": "ETHUSD", "ETHFI": "ETHFIUSD"}
        self._nonce = 0

    def new_id(self, number):
        return f"OQCLML-BW3P3-{number:06}"

    def answer(self, request):
        result = self._public(request.path) or self._refusal(request) or self._private(request)
        if result is None:
            return None
        return 200, {"error": [result]} if isinstance(result, str) else {"error": [], "result": result}

    def _public(self, path):
        if path == "/0/public/Assets":
            return {
                key: {"altname": name, "decimals": 8, "status": "enabled"} for key, name in _ASSETS.items()
            }
        if path == "/0/public/AssetPairs":
            return {key: _pair(name, base) for name, (key, base) in _PAIRS.items()}
        return None

    def _refusal(self, request):
        nonce = str(request.params.get("nonce"))
        signed = request.path.encode() + hashlib.sha256((nonce + request.body).encode()).digest()
        signature = base64.b64encode(hmac.digest(base64.b64decode(SECRET), signed, "sha512")).decode()
        if (request.headers["API-Key"], request.headers["API-Sign"]) != (KEY, signature):
            return "EAPI:Invalid key"
        if int(nonce) <= self._nonce:
            return "EAPI:Invalid nonce"
        self._nonce = int(nonce)
        return None

    def _private(self, request):
        params = request.params
        match request.path.removeprefix("/0/private/"):
            case "OpenOrders":
                return {"open": {order.id: _order(order) for order in self.resting()}}
            case "QueryOrders":
                return {txid: _order(self.orders[txid]) for txid in params["txid"].split(",")}
            case "CancelAll":
                return {"count": sum(map(self.cancel, self.resting()))}
            case "CancelOrderBatch" if len(params["orders"]) > 50:
                return "EGeneral:Invalid arguments"
            case "CancelOrderBatch":
                return {"count": sum(self.cancel(self.orders.get(txid)) for txid in params["orders"])}
            case "CancelOrder":
                return self._cancel_one(self.orders[params["txid"]])
            case "OpenPositions":
                return [_position(symbol, size) for symbol, size in self.positions.items()]
        return None

    def _cancel_one(self, order):
        if self.cancel(order):
            return {"count": 1}
        return "EGeneral:Permission denied" if order.status == "open" else "EOrder:Unknown order"


def _pair(name, base):
    names = {"altname": name, "wsname": f"{_ASSETS[base]}/USD", "base": base, "quote": "ZUSD"}
    return {**names, "pair_decimals": 1, "lot_decimals": 8, "status": "online"}


def _order(order):
    kind = _TYPES[order.kind]
    words = f"{order.side} 1.00000000 {order.symbol} @ {kind.replace('-', ' ')} 100.0"
    description = {
        "pair": order.symbol,
        "type": order.side,
        "ordertype": kind,
        "price": "100.0",
        "price2": "0",
    }
    description |= {"leverage": order.extra.get("leverage", "none"), "order": words}
    figures = {"opentm": order.at, "vol": str(order.size), "vol_exec": "0.00000000", "oflags": "fciq"}
    return {"status": _STATUSES[order.status], "descr": description, **figures, **order.extra}


def _position(symbol, size):
    return {"pair": _PAIRS[symbol][0], "type": "buy" if size > 0 else "sell", "vol": str(abs(size))}
