"""What `serve` costs while idle, and whether it grows over many halts and resumes.

    python -m benchmarks.endurance [--servers N] [--idle SECONDS] [--cycles N]

Run it as root. Exit 1 if a target is missed.
"""

import argparse
import sys
import time

from benchmarks.stage import TIMING, staged, usage_of, verdict

FLAT_MB = 5
"""What memory may grow by, from a fifth of the way through the cycles to their end."""


def idle(serve, seconds):
    before, _ = usage_of(serve.pid)
    time.sleep(seconds)
    share = 100 * (usage_of(serve.pid)[0] - before) / seconds
    return verdict("idle, under 2% of a core", f"{share:.2f}%", share < 2)


def cycle(controller, serve, cycles):
    sizes = []
    for _ in range(cycles):
        controller.halt("trading").expect(0)
        controller.resume().expect(0)
        sizes.append(usage_of(serve.pid)[1])
    early, last = sizes[cycles // 5], sizes[-1]
    figure = f"{early:.1f} MB after {cycles // 5 + 1}, {last:.1f} MB after {cycles}"
    return verdict("memory flat over halts and resumes", figure, last - early < FLAT_MB)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", type=int, default=100)
    parser.add_argument("--idle", type=float, default=60)
    parser.add_argument("--cycles", type=int, default=200)
    options = parser.parse_args()
    with staged(options.servers) as stage:
        stage.start_daemons()
        controller = stage.controller("armed", timing={**TIMING, "settle": "50ms"})
        with stage.serving(controller) as serve:
            met = [idle(serve, options.idle)] if options.idle else []
            met += [cycle(controller, serve, options.cycles)] if options.cycles else []
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
