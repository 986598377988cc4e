"""Whether loading ccxt, or a venue that hangs, delays a signal.

    python -m benchmarks.venues [--servers N] [--rounds N]

Run it as root. The venue is the tests' local stand-in for Binance. Exit 1 if, cold or armed, the
median time to the last death with a venue is above the slowest round with none, or if a cold halt's first
cancel does not come 20% sooner than that of a bare ccxt script.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time

from benchmarks.stage import COMMAND, staged, verdict
from tests.exchanges import ENVIRONMENT, KEY, SECRET, Binance

CASES = ("none", "healthy", "hanging")
BARE = f"""
import re, sys, ccxt
venue = ccxt.binanceusdm({{"apiKey": "{KEY}", "secret": "{SECRET}", "options": {{"fetchCurrencies": False}}}})
urls = venue.urls["api"]
urls.update({{name: re.sub("https://[^/]+", sys.argv[1], url) for name, url in urls.items()}})
venue.load_markets()
venue.cancel_all_orders("BTC/USDT:USDT")
"""


def bare_script():
    """Seconds to the first cancel of a script that already knows which market has the order."""
    with Binance() as venue:
        venue.place("BTC")
        began = time.time()
        subprocess.run([sys.executable, "-c", BARE, venue.url], check=True)
        return venue.first_cancel_at - began


def lap(stage, controller, venue, hanging):
    """Seconds to the last death, and to the first cancel."""
    venue.place("BTC")
    venue.first_cancel_at = None
    stage.start_daemons()
    # The step of a venue that hangs is unknown, so that halt exits 1.
    taken = stage.lap(
        [COMMAND, "halt", "trading"], controller.environment(extra=ENVIRONMENT), code=int(hanging)
    )
    began = time.time() - taken.result
    controller.run("resume", "--yes", env=ENVIRONMENT).expect(0)
    return taken.death, venue.first_cancel_at and venue.first_cancel_at - began


def measure(stage, mode, rounds):
    with contextlib.ExitStack() as stack:
        venues, controllers = {case: stack.enter_context(Binance()) for case in CASES}, {}
        for case, venue in venues.items():
            listed = None if case == "none" else {"main": venue.entry(orders="all", timeout="3s")}
            controllers[case] = stage.controller(f"{mode}-{case}", venues=listed)
            if mode == "armed":
                stack.enter_context(stage.serving(controllers[case], **ENVIRONMENT))
        time.sleep(5 if mode == "armed" else 0)  # serve loads the markets after it has armed.
        venues["hanging"].hang()
        laps = {case: [] for case in CASES}
        for _ in range(rounds + 1):
            for case in CASES:
                laps[case].append(lap(stage, controllers[case], venues[case], case == "hanging"))
    return {case: taken[1:] for case, taken in laps.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    met = []
    with staged(options.servers) as stage:
        for mode in ("cold", "armed"):
            laps = measure(stage, mode, options.rounds)
            deaths = {case: [death for death, _ in taken] for case, taken in laps.items()}
            middle = {case: statistics.median(times) for case, times in deaths.items()}
            cancel = statistics.median(first for _, first in laps["healthy"])
            figure = ", ".join(f"{case} {death:.3f} s" for case, death in middle.items())
            figure += f"; first cancel {cancel:.3f} s"
            met.append(
                verdict(
                    f"{mode}, a venue delays no signal", figure, max(middle.values()) <= max(deaths["none"])
                )
            )
            if mode == "cold":
                bare = statistics.median(bare_script() for _ in range(options.rounds))
                figure = f"{cancel:.3f} s against {bare:.3f} s"
                met.append(verdict("cold, 20% sooner than a bare ccxt script", figure, cancel <= 0.8 * bare))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
