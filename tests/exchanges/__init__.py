"""Local stand-ins for the order routes of each described venue, for the real ccxt client."""

from tests.exchanges.alpaca import Alpaca
from tests.exchanges.binance import Binance
from tests.exchanges.kraken import Kraken
from tests.exchanges.stand_in import ENVIRONMENT, KEY, SECRET, StandIn

__all__ = ["ENVIRONMENT", "KEY", "SECRET", "Alpaca", "Binance", "Kraken", "StandIn"]
