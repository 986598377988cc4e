"""What the gate costs with no halt, as ratios to what it cannot avoid.

    python -m benchmarks.gate [--rounds N] [--json]

Each figure is the median of the rounds. A round times the baseline and the subject back to back, calls
in processor time (user and system) and process starts by the clock. Exit 1 if a ratio misses its target.
"""

import argparse
import asyncio
import compileall
import contextlib
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import timeit

import killswitch
from killswitch.adapters import guard
from killswitch.gate import StopInterrupt, StopProtocol, check_trading
from killswitch.session import Session, spawn

ACKS, STOPS, LOCKS, CALLS = 200_000, 200, 200, 500
GUARD_US = 250_000
EVENT = b'{"session_id": "scribe", "tool_name": "Edit", "tool_input": {"file_path": "/srv/app/src/main.py"}}'


def per_call(work):
    return lambda: timeit.timeit(work, timer=time.process_time, number=CALLS) / CALLS


def per_start(*command, stdin=b""):
    def measure():
        start = time.perf_counter()
        subprocess.run(command, input=stdin, check=True)
        return time.perf_counter() - start

    return measure


def compare(name, target, baseline, subject, rounds):
    baseline(), subject()
    pairs = [(baseline(), subject()) for _ in range(rounds)]
    ratio = statistics.median(ours / base for base, ours in pairs)
    base, ours = (statistics.median(times) * 1e6 for times in zip(*pairs, strict=True))
    return {
        "name": name,
        "baseline_us": base,
        "us": ours,
        "ratio": ratio,
        "target": target,
        "met": ratio <= target,
    }


def grow(protocol):
    """A folder that has been in use for years."""
    for number in range(STOPS):
        protocol.acknowledge_stop("benchmark", f"old-{number}", "looping")
    for number in range(LOCKS):
        protocol.add_hands_off(f"account-{number}", "under review")
    with open(protocol.ack_log_path, "r+b") as log:
        line = log.readline()
        log.seek(0, os.SEEK_END)
        log.write(line * ACKS)
    time.sleep(2.1)  # For two seconds after a change, each check reads the registry instead of its date.


def measure(folder, rounds):
    halts = f"{folder}/server/halts"
    os.makedirs(halts)
    os.environ.update(KILLSWITCH_DIR=f"{folder}/server", KILLSWITCH_GATE_DIR=f"{folder}/gate")
    os.environ.pop("KILLSWITCH_SESSION", None)
    listing = per_call(lambda: os.listdir(halts))
    yield compare("check_trading", 3, listing, per_call(lambda: check_trading("BTC-USD")), rounds)
    os.environ["KILLSWITCH_DIR"] = folder
    yield compare(
        "check_trading, no halts folder yet", 3, listing, per_call(lambda: check_trading("BTC-USD")), rounds
    )
    os.environ["KILLSWITCH_DIR"] = f"{folder}/server"
    protocol = StopProtocol()
    check = per_call(lambda: protocol.pre_tool_check("scribe", "acme"))
    yield compare("pre_tool_check, no files yet", 10, listing, check, rounds)
    grow(protocol)
    yield compare(f"pre_tool_check, {ACKS:,} acks, {LOCKS} locks", 10, listing, check, rounds)
    with Session("scribe").calling(), spawn().calling():
        grandchild = spawn().id
    check = per_call(lambda: protocol.pre_tool_check(grandchild, "acme"))
    yield compare("the same, for a grandchild", 10, listing, check, rounds)
    compileall.compile_dir(os.path.dirname(killswitch.__file__), quiet=1)  # As an install does.
    bare = per_start(sys.executable, "-c", "pass")
    command = os.path.join(sysconfig.get_path("scripts"), "killswitch-gate")
    yield compare("killswitch-gate trading", 3, bare, per_start(command, "trading", "BTC-USD"), rounds)
    yield compare("killswitch-gate agents", 3, bare, per_start(command, "agents"), rounds)
    yield compare("killswitch-gate hook", 3, bare, per_start(command, "hook", stdin=EVENT), rounds)


def guard_delays(folder, rounds):
    """Seconds from a stop to the end of a guarded task."""
    os.environ.update(KILLSWITCH_DIR=folder, KILLSWITCH_GATE_DIR=f"{folder}/guarded")
    protocol = StopProtocol()

    async def once(session, after):
        stopped = []

        def stop():
            stopped.append(time.perf_counter())
            protocol.acknowledge_stop("benchmark", session)

        with contextlib.suppress(StopInterrupt):
            async with guard(session):
                asyncio.get_running_loop().call_later(after, stop)
                await asyncio.sleep(60)
        return time.perf_counter() - stopped[0]

    return [asyncio.run(once(f"task-{number}", 0.1 * number / rounds)) for number in range(rounds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = list(measure(folder, options.rounds))
        slowest = max(guard_delays(folder, options.rounds)) * 1e6
    figures = {"baseline_us": GUARD_US, "us": slowest, "ratio": slowest / GUARD_US, "target": 1}
    rows.append({"name": "guard at its slowest, against 250 ms", **figures, "met": slowest <= GUARD_US})
    if options.json:
        print(json.dumps(rows))
    else:
        print(f"{'':44}{'us':>9}{'baseline':>10}{'ratio':>8}{'target':>8}")
        for row in rows:
            figures = f"{row['us']:9.1f}{row['baseline_us']:10.1f}{row['ratio']:7.2f}x{row['target']:7}x"
            print(f"{row['name']:44}{figures}  {'met' if row['met'] else 'MISSED'}")
    return int(not all(row["met"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
