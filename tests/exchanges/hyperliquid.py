"""Hyperliquid: public lists by address, markets by number, and actions signed with a wallet's key."""

from ccxt import hyperliquid

from tests.exchanges.stand_in import StandIn

WALLET, PRIVATE_KEY = "0x" + "5a" * 20, "0x" + "17" * 32
_TYPES = {
    "limit": "Limit",
    "stop": "Stop Market",
    "trailing": "Stop Market",
    "take-profit": "Take Profit Market",
}
_NUMBERS = {"BTC": 0, "ETH": 1, "ETHFI": 2, "@1": 10001, "xyz:GOLD": 110000}
_TOKENS = [
    {"name": name, "index": number, "szDecimals": 2, "weiDecimals": 8}
    for number, name in enumerate(("USDC", "HYPE"))
]
_SPOT = {"tokens": _TOKENS, "universe": [{"name": "@1", "index": 1, "tokens": [1, 0]}]}
_ERRORS = {"gone": "Order was never placed, already canceled, or filled.", "refused": "Cannot cancel now."}


class Hyperliquid(StandIn):
    """It checks a signature by making it again with ccxt, so the signing itself is taken on trust."""

    ccxt, listing, cancels = "hyperliquid", "frontendOpenOrders", "/exchange"
    every_kind = ({}, {"kind": "stop"}, {"symbol": "@1"}, {"symbol": "xyz:GOLD"}, {"book": "twap"})
    credentials = (("walletAddress", WALLET), ("privateKey", PRIVATE_KEY))

    def __init__(self):
        super().__init__()
        self.coins = {coin: coin for coin in ("BTC", "ETH", "ETHFI")}
        self.account, self._signer = WALLET, hyperliquid(dict(self.credentials))

    def answer(self, request):
        params = request.params
        if request.path == "/info":
            found = self._markets(params)
            return 200, self._account(params) if found is None else found
        action, vault = params["action"], params.get("vaultAddress")
        right = self._signer.sign_l1_action(action, params["nonce"], vault and vault[2:])
        if params["signature"] != right or (vault or WALLET) != self.account:
            return 200, {"status": "err", "response": "User or API Wallet does not exist."}
        if action["type"] == "twapCancel":
            data = {"status": self._cancel(action["a"], action["t"], "twap")}
        else:
            data = {"statuses": [self._cancel(one["a"], one["o"], "") for one in action["cancels"]]}
        return 200, {"status": "ok", "response": {"type": action["type"], "data": data}}

    def _cancel(self, number, order_id, book):
        order = self.orders[str(order_id)]
        end = self.outcome(order if (_NUMBERS[order.symbol], order.book) == (number, book) else None)
        return {"error": _ERRORS[end]} if end in _ERRORS else "success"

    def _markets(self, params):
        names = ["xyz:GOLD"] if params.get("dex") else list(self.coins)
        universe = {"collateralToken": 0, "universe": [{"name": one, "szDecimals": 2} for one in names]}
        return {
            "spotMeta": _SPOT,
            "spotMetaAndAssetCtxs": [_SPOT, [{}, {}]],
            "metaAndAssetCtxs": [universe, [{} for _ in names]],
            "perpDexs": [None, {"name": "xyz"}],
        }.get(params["type"])

    def _account(self, params):
        ours, dex = params["user"] == self.account, params.get("dex", "")
        if params["type"] == "userRole":
            return {"role": "user" if ours else "agent"}
        if params["type"] == "clearinghouseState":
            held = () if dex else self.positions.items()
            return {"assetPositions": [{"position": {"coin": one, "szi": str(n)}} for one, n in held]}
        if params["type"] == "twapHistory":
            twaps = [one for one in self.orders.values() if ours and one.book == "twap"]
            steps = [(one, "activated") for one in twaps] + [
                (one, "terminated") for one in twaps if one.status != "open"
            ]
            return [
                {"twapId": int(one.id), "state": _order(one), "status": {"status": word}}
                for one, word in steps
            ]
        here = self.newest(lambda one: ours and not one.book and one.symbol.rpartition(":")[0] == dex)
        return [{"oid": int(one.id), "orderType": _TYPES[one.kind], **_order(one)} for one in here]


def _order(order):
    terms = {"side": "B" if order.side == "buy" else "A", "sz": str(order.size), "reduceOnly": False}
    return {"coin": order.symbol, **terms, **order.extra}
