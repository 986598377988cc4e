"""From starting the command to the last daemon's death, for killswitch and its peers in turn.

    python -m benchmarks.race [--servers N] [--rounds N] [--only NAME...] [--save FILE]

Run it as root. Each figure is the median of the rounds, after one that is not counted.
Exit 1 if a target is missed.
"""

import argparse
import dataclasses
import functools
import json
import statistics
import sys
from pathlib import Path

from benchmarks.peers import peers
from benchmarks.stage import Lap, staged, verdict

ARMED, COLD, FLOOR = "killswitch, armed", "killswitch, cold", "floor"


def race(stage, rounds, only):
    runners = {
        FLOOR: functools.partial(stage.lap, None, None),
        ARMED: functools.partial(stage.armed_halt, stage.controller("armed")),
        COLD: functools.partial(stage.halt, stage.controller("cold")),
        **{name: functools.partial(stage.lap, *command) for name, command in peers(stage).items()},
    }
    laps = {name: [] for name in runners if not only or any(word in name for word in only)}
    for _ in range(rounds + 1):
        for name, taken in laps.items():
            taken.append(runners[name]())
    return {name: taken[1:] for name, taken in laps.items()}


def median(laps):
    return Lap(*map(statistics.median, zip(*map(dataclasses.astuple, laps), strict=True)))


def judge(servers, deaths):
    armed, cold = deaths["pdsh"] / deaths[ARMED], deaths[COLD] / deaths["pdsh"]
    fastest = min(death for name, death in deaths.items() if name not in (ARMED, COLD, FLOOR))
    if servers <= 3:
        yield verdict("armed, at least 3x faster than pdsh", f"{armed:.1f}x", armed >= 3)
        yield verdict("cold, at most 2x pdsh's time", f"{cold:.2f}x", cold <= 2)
    else:
        yield verdict("armed, at least 15x faster than pdsh", f"{armed:.1f}x", armed >= 15)
        yield verdict("cold, no slower than pdsh", f"{cold:.2f}x its time", cold <= 1)
        share = deaths[COLD] / fastest
        yield verdict("cold, no slower than the fastest peer", f"{share:.2f}x its time", share <= 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=[])
    parser.add_argument("--save", type=Path)
    options = parser.parse_args()
    with staged(options.servers) as stage:
        laps = race(stage, options.rounds, options.only)
    print(f"\n| {options.servers} servers | Last death | Range | Exit | CPU | Memory |")
    print("|---" * 6 + "|")
    for name, taken in laps.items():
        middle, deaths = median(taken), [lap.death for lap in taken]
        times = f"{middle.death:.3f} s | {min(deaths):.3f} to {max(deaths):.3f} | {middle.result:.2f} s"
        print(f"| {name} | {times} | {middle.cpu:.2f} s | {middle.megabytes:.0f} MB |")
    deaths = {name: median(taken).death for name, taken in laps.items()}
    if options.save:
        options.save.write_text(json.dumps({"servers": options.servers, "deaths": deaths}))
    return int({ARMED, COLD, "pdsh"} <= set(deaths) and not all(list(judge(options.servers, deaths))))


if __name__ == "__main__":
    sys.exit(main())
