"""How fast an alert halts, beside the armed command, and whether it still does in a storm.

    python -m benchmarks.alerts [--servers N] [--rounds N] [--requests N] [--json]

Run it as root. It starts `killswitch serve` on a fleet of OpenSSH servers with three daemons each, in a
sandbox that has only loopback. Times run from opening the alert's connection, or starting the command,
to the last daemon's death as seen from outside. Exit 1 if a target is missed.
"""

import argparse
import asyncio
import compileall
import contextlib
import json
import os
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from urllib.request import urlopen

import killswitch
from tests.fleet import Controller, Deaths, Fleet, enter_sandbox, wait_until

ADDRESS, SECRET = ("127.0.0.1", 8710), "benchmark-secret"
ASSETS = {"btc": "BTC-USD", "eth": "ETH-USD", "sol": "SOL-USD"}
SENDERS, SLOW_CLIENTS, LONGEST_STORM = 128, 400, 300
FLAT_MB = 5
"""What memory may grow by, from a fifth of the way into the storm to any later moment."""
RULES = [
    {"match": {"alertname": "Spread"}, "halt": "asset", "assets": "SOL-USD"},
    {"match": {"alertname": "Runaway"}, "halt": "trading"},
]


def alert(name, firing, secret=SECRET):
    entry = {"status": "firing", "labels": {"alertname": name}, "startsAt": str(firing)}
    body = json.dumps({"version": "4", "alerts": [entry]})
    head = f"POST /alerts/prom HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {secret}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


async def send(request):
    """The answer's status, or "dropped"."""
    with contextlib.suppress(OSError, IndexError):
        reader, writer = await asyncio.open_connection(*ADDRESS)
        with contextlib.closing(writer):
            writer.write(request)
            return (await reader.read()).split()[1].decode()
    return "dropped"


class Bench:
    def __init__(self, fleet, servers, folder):
        self.servers = fleet.boot([f"s{number:03}" for number in range(servers)])
        self.daemons = {name: [server.daemon(name) for server in self.servers] for name in ASSETS}
        entries = {
            name: {"servers": "all", "role": "trading", "assets": ASSETS[name], "process": each[0].process}
            for name, each in self.daemons.items()
        }
        alerts = {"sources": {"prom": {"kind": "alertmanager", "secret": SECRET}}, "rules": RULES}
        path = fleet.inventory(daemons=entries, alerts=alerts, serve={"listen": "{}:{}".format(*ADDRESS)})
        self.controller = Controller(folder, path)

    @contextlib.contextmanager
    def serving(self):
        with self.controller.start("serve") as self.serve:
            try:
                wait_until(lambda: self.metric("servers_armed") == len(self.servers), "serve to arm", 300)
                yield
            finally:
                self.serve.terminate()
                self.serve.communicate()

    def metric(self, name):
        with contextlib.suppress(OSError), urlopen("http://{}:{}/metrics".format(*ADDRESS)) as answer:
            return float(re.search(rf"^killswitch_{name} (.*)$", answer.read().decode(), re.M)[1])
        return None

    def halts(self):
        return self.metric("halt_duration_seconds_count")

    def deaths(self):
        return Deaths([pid for each in self.daemons.values() for daemon in each for pid in daemon.pids])

    def resident_mb(self):
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.serve.pid}/status").read_text())[1]) / 1024

    def timed(self, pull):
        """Seconds from `pull` to the last death. Afterwards the fleet is running again."""
        before = self.halts()
        with self.deaths() as deaths:
            start = time.time()
            pull()
            took = deaths.wait() - start
        wait_until(lambda: self.halts() == before + 1, "the halt to end, and to have gone through serve")
        self.controller.resume().expect(0)
        for daemon in (daemon for each in self.daemons.values() for daemon in each):
            daemon.wait_until_up()
        time.sleep(1)  # Let serve finish reading the resume, so that neither side pays for it.
        return took


def race(bench, rounds):
    """The two take turns going first. The first pair is thrown away."""
    ways = {
        "alert": lambda: asyncio.run(send(alert("Runaway", time.time()))),
        "command": lambda: bench.controller.run("halt", "trading").expect(0),
    }
    times = {way: [] for way in ways}
    for number in range(rounds + 1):
        for way in sorted(ways, reverse=bool(number % 2)):
            times[way].append(bench.timed(ways[way]) * 1000)
    medians = {f"{way}_ms": statistics.median(each[1:]) for way, each in times.items()}
    ranges = {f"{way}_range_ms": [min(each[1:]), max(each[1:])] for way, each in times.items()}
    return {**medians, **ranges, "met": medians["alert_ms"] <= medians["command_ms"]}


async def hold(opened):
    """Send half a request and wait, again whenever serve drops the connection."""
    while True:
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection(*ADDRESS)
            with contextlib.closing(writer):
                opened["slow"] += 1
                writer.write(b"POST /alerts/prom HTTP/1.1\r\nHost: x\r\nX-Slow: ")
                await reader.read()
        await asyncio.sleep(1)


async def blow(bench, requests, figures):
    """The real alert is sent half-way, and once more at three quarters, as an HA pair would."""
    answers, opened, memory, real = Counter(), Counter(), {}, []
    numbers = iter(range(requests))

    async def sender():
        for number in numbers:
            noise = (
                alert("Spread", "old"),
                alert(f"Noise{number}", number),
                alert("Runaway", number, "wrong"),
            )
            if number % 100 == 0:
                memory[number] = bench.resident_mb()
            if number in (requests // 2, requests * 3 // 4):
                figures.setdefault("sent_at", time.time())
                real.append(await send(alert("Runaway", "real")))
            answer = await send(noise[number % 3])
            answers[f"{('duplicate', 'ignored', 'unauthenticated')[number % 3]} {answer}"] += 1

    slow = [asyncio.create_task(hold(opened)) for _ in range(SLOW_CLIENTS)]
    while opened["slow"] < SLOW_CLIENTS:
        await asyncio.sleep(0.01)
    await asyncio.gather(*(sender() for _ in range(SENDERS)))
    warm = memory[requests // 500 * 100]
    figures |= {"answers": dict(answers), "real_answers": real, "slow_connections": opened["slow"]}
    figures |= {"warm_mb": warm, "peak_mb": max(memory.values()), "end_mb": bench.resident_mb()}
    for task in slow:
        task.cancel()


def storm(bench, requests):
    before = bench.halts()
    asyncio.run(send(alert("Spread", "old")))
    wait_until(lambda: bench.halts() == before + 1, "the halt that the duplicates repeat")
    figures, start = {"idle_mb": bench.resident_mb()}, time.time()
    with bench.deaths() as deaths:
        asyncio.run(asyncio.wait_for(blow(bench, requests, figures), LONGEST_STORM))
        figures |= {
            "seconds": time.time() - start,
            "halt_ms": (deaths.wait() - figures.pop("sent_at")) * 1000,
        }
    levels = [halt["level"] for halt in bench.controller.status().json["halts"]]
    once = sorted(levels) == [1, 2] and figures["real_answers"] == ["202", "200"] and figures["halt_ms"] > 0
    flat = max(figures["peak_mb"], figures["end_mb"]) - figures["warm_mb"] <= FLAT_MB
    return {**figures, "halts": len(levels) - 1, "met": once and flat}


def show(found):
    speed, wind = found["race"], found["storm"]
    print(f"To the last death, {found['servers']} servers, median of {found['rounds']} (least to most)")
    for way in ("alert", "command"):
        print(
            "  {:8}{:7.1f} ms ({:.1f} to {:.1f})".format(way, speed[f"{way}_ms"], *speed[f"{way}_range_ms"])
        )
    print(f"  the alert is no slower: {'met' if speed['met'] else 'MISSED'}")
    print(f"Storm of {found['requests']:,} requests in {wind['seconds']:.1f} s, {SLOW_CLIENTS} slow clients")
    for answer, total in sorted(wind["answers"].items()):
        print(f"  {total:6,} {answer}")
    print(
        f"  real alert: {' then '.join(wind['real_answers'])}; {wind['halts']} halt, {wind['halt_ms']:.0f} ms"
    )
    print(
        "  MB: idle {idle_mb:.1f}, a fifth in {warm_mb:.1f}, peak {peak_mb:.1f}, end {end_mb:.1f}".format(
            **wind
        )
    )
    print(f"  one halt, and memory within {FLAT_MB} MB: {'met' if wind['met'] else 'MISSED'}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--servers", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    enter_sandbox()
    compileall.compile_dir(os.path.dirname(killswitch.__file__), quiet=1)  # As an install does.
    found = {key: getattr(options, key) for key in ("servers", "rounds", "requests")}
    with tempfile.TemporaryDirectory() as folder, Fleet() as fleet:
        bench = Bench(fleet, options.servers, folder)
        with bench.serving():
            found |= {"race": race(bench, options.rounds), "storm": storm(bench, options.requests)}
    if options.json:
        print(json.dumps(found))
    else:
        show(found)
    return int(not (found["race"]["met"] and found["storm"]["met"]))


if __name__ == "__main__":
    sys.exit(main())
