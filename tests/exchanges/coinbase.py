"""Coinbase Advanced Trade: orders by status, a cursor, and pages that may be shorter than was asked."""

import base64
import json

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from tests.exchanges.stand_in import StandIn

_NAME, _KEY = "organizations/stand-in/apiKeys/one", ec.derive_private_key(20261229, ec.SECP256R1())
_PEM = _KEY.private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
)

_REASONS = {"gone": "UNKNOWN_CANCEL_ORDER", "refused": "INVALID_CANCEL_REQUEST"}


class Coinbase(StandIn):
    ccxt, listing, cancels = "coinbase", "GET .*historical/batch", "batch_cancel"
    every_kind = ({}, {"kind": "stop"}, {"book": "PENDING"}, {"book": "QUEUED"})
    credentials = (("apiKey", _NAME), ("secret", _PEM.decode()))

    def __init__(self):
        super().__init__()
        self.coins = {coin: f"{coin}-USD" for coin in ("BTC", "ETH", "ETHFI")}

    def answer(self, request):
        params, route = request.params, request.path.removeprefix("/api/v3/brokerage/")
        if route == "market/products":
            return 200, {"products": [] if params else [_market(coin) for coin in self.coins]}
        claims = _claims(request.headers["Authorization"].removeprefix("Bearer "))
        if claims.get("sub") != _NAME or not self.is_timely(claims["nbf"] * 1000, ahead=1, behind=60):
            return 401, "Unauthorized"
        if route == "orders/historical/batch":
            found = self.newest(lambda one: _status(one) == params["order_status"], params.get("cursor"))
            rows, more = [_order(one) for one in found[:100]], len(found) > 100
            return 200, {"orders": rows, "has_next": more, "cursor": rows[-1]["order_id"] if more else ""}
        if route == "orders/batch_cancel" and len(params["order_ids"]) <= 100:
            ends = {one: self.outcome(self.orders[one]) for one in params["order_ids"]}
            rows = [
                {"order_id": one, "success": end == "cancelled", "failure_reason": _REASONS.get(end)}
                for one, end in ends.items()
            ]
            return 200, {"results": rows}
        held = self.positions.items()
        rows = [
            {"product_id": one, "side": "LONG" if n > 0 else "SHORT", "number_of_contracts": abs(n)}
            for one, n in held
        ]
        return (200, {"positions": rows}) if route == "cfm/positions" else None


def _claims(token):
    signed, _, signature = token.rpartition(".")
    raw = base64.urlsafe_b64decode(signature + "==")
    halves = (int.from_bytes(raw[:32]), int.from_bytes(raw[32:]))
    try:
        _KEY.public_key().verify(
            utils.encode_dss_signature(*halves), signed.encode(), ec.ECDSA(hashes.SHA256())
        )
    except InvalidSignature:
        return {}
    return json.loads(base64.urlsafe_b64decode(signed.partition(".")[2] + "=="))


def _market(coin):
    return {
        "product_id": f"{coin}-USD",
        "base_currency_id": coin,
        "quote_currency_id": "USD",
        "product_type": "SPOT",
    }


def _status(order):
    return "CANCEL_QUEUED" if order.status == "cancelling" else order.book or "OPEN"


def _order(order):
    kind = "stop_limit_stop_limit_gtc" if order.kind == "stop" else "limit_limit_gtc"
    terms = {"side": order.side.upper(), "order_configuration": {kind: {"base_size": str(order.size)}}}
    return {
        "order_id": order.id,
        "product_id": order.symbol,
        "status": _status(order),
        "product_type": "SPOT",
        **terms,
        **order.extra,
    }
