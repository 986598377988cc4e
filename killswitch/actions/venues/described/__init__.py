"""One description for each venue: its books, how each is paged, and how each is cancelled.

Each module has the name of ccxt's class, and also describes the classes that derive from that.
"""

import importlib

from killswitch.actions.venues.client import ccxt_class
from killswitch.actions.venues.exchange import Exchange
from killswitch.actions.venues.orders import Account
from killswitch.actions.venues.undescribed import Undescribed

DESCRIBED = (
    "alpaca",
    "binance",
    "bitget",
    "bybit",
    "coinbase",
    "gate",
    "hyperliquid",
    "kraken",
    "krakenfutures",
    "okx",
)


def connect(account: Account) -> Exchange:
    """The client for `account`. It sends nothing yet."""
    for name in (parent.__name__ for parent in ccxt_class(account.ccxt).__mro__):
        if name in DESCRIBED:
            described: Exchange = importlib.import_module(f"{__name__}.{name}").Described(account)
            return described
    return Undescribed(account)
