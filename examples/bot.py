"""A bot that asks the gate before each order. It prints its orders instead of sending them.

python examples/bot.py BTC-USD ETH-USD
"""

import sys
import time

from killswitch.gate import StopInterrupt, check_trading


def main(assets):
    while True:
        for asset in assets:
            try:
                check_trading(asset)
            except StopInterrupt as stop:
                if stop.level > 1:
                    sys.exit(str(stop))
                print(f"refused {asset}: {stop}", flush=True)  # An asset halt: the others go on.
            else:
                print(f"order {asset}", flush=True)
        time.sleep(0.1)


if __name__ == "__main__":
    main(sys.argv[1:] or ["BTC-USD", "ETH-USD"])
