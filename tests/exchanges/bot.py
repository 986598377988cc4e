"""A bot that quotes until it is killed: `bot.py URL COIN`. TERM only makes it quote faster."""

import contextlib
import json
import signal
import sys
import time
import urllib.request

pause = 0.1


def hurry(*_):
    global pause
    pause = 0.02


def main(url, coin):
    signal.signal(signal.SIGTERM, hurry)
    while True:
        with contextlib.suppress(OSError):
            urllib.request.urlopen(f"{url}/stand-in/orders", json.dumps({"symbol": coin}).encode()).close()
        time.sleep(pause)


if __name__ == "__main__":
    main(*sys.argv[1:])
