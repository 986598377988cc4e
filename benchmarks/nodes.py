"""A halt through the installed helper and through NATS, against one over plain SSH.

    python -m benchmarks.nodes [installed] [real] [simulated] [--servers N] [--simulated N]

Run it as root. Each figure is the median of the rounds, after one that is not counted.
Exit 1 if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.fleets import medians, ratio
from benchmarks.simulated_nodes import name_of
from benchmarks.stage import TIMING, staged, verdict
from tests.fleet import wait_until
from tests.fleet.broker import Broker
from tests.fleet.controller import COMMAND

ROOT = Path(__file__).parents[1]
PLAIN = {"dir": "/var/lib/prod"}


def with_helper(stage, **sections):
    """The controller of an installed fleet."""
    stage.controller("prod", timing=sections.get("timing", TIMING)).run("install").expect(0)
    return stage.controller("prod", **{"ssh": {**PLAIN, "installed": True}, **sections})


def installed(_):
    with staged(3) as stage:
        both = with_helper(stage), stage.controller("plain")
        for name, halt in (("armed", stage.armed_halt), ("cold", stage.halt)):
            ours, plain = medians(*(lambda one=one, halt=halt: halt(one).death for one in both), rounds=11)
            yield ratio(f"{name} on 3 servers, the helper against a shell", ours, plain, 1)


def real(options):
    with staged(options.servers) as stage, Broker(stage.fleet, stage.fleet.servers) as broker:
        # So many nodes, helpers and watchers on a few cores take longer to verify than the default allows.
        patient = {"timing": TIMING | {"deadline": "60s"}}
        nodes = with_helper(stage, nats=broker.section, ssh={**PLAIN, "transport": "nats"}, **patient)
        plain = stage.controller("plain", **patient)
        for server in stage.servers:
            log = broker.start_node(server)
            wait_until(lambda log=log: "waiting" in log.read_text(), "a node", 60)

        def lap(controller):
            """A node looks ahead every five seconds."""
            stage.start_daemons()
            time.sleep(7)
            return stage.armed_halt(controller).death

        ours, theirs = medians(lambda: lap(nodes), lambda: lap(plain), rounds=3)
        yield ratio(f"{options.servers} real nodes against armed SSH", ours, theirs, 1)


def simulated(options):
    count, program = options.simulated, [sys.executable, "-m", "benchmarks.simulated_nodes"]
    with staged(1) as stage, Broker(stage.fleet, ["*"], members=1) as broker:
        (server,), trust = stage.servers, {"SSL_CERT_FILE": str(broker.ca), "PYTHONPATH": str(ROOT)}
        names = {server.name: None, f"n[00000:{name_of(count - 1)[1:]}]": {"transport": "nats"}}
        controller = with_helper(stage, nats=broker.section, ssh=PLAIN, servers=names)
        server.write("/srv/controllers", broker.controllers.read_text())
        server.write("/srv/ca.pem", broker.ca.read_text())
        log, words = server.write("/srv/nodes.log", ""), f"nodes {broker.urls[0]} {count}"
        server.spawn(
            f"{' '.join(program)} {words} >>/srv/nodes.log 2>&1",
            env={**trust, "SSL_CERT_FILE": "/srv/ca.pem"},
        )
        wait_until(lambda: "ready" in log.read_text(), "the nodes", 120)

        output = stage.folder / "output"

        def lap(argv, env):
            """Seconds until the last node has it, seconds until the end, and megabytes."""
            began = time.time()
            with output.open("w") as file:
                process = subprocess.Popen(argv, env=env, stdout=file)
            _, process.returncode, usage = os.wait4(process.pid, 0)
            assert process.returncode == 0, log.read_text() + output.read_text()
            ended = time.time()
            return float(server.read("/srv/reached")) - began, ended - began, usage.ru_maxrss / 1024

        halts, asks = [], []
        for _ in range(4):
            stage.start_daemons()
            asks.append(lap([*program, "ask", broker.urls[0], str(count)], trust))
            halts.append(lap([COMMAND, "halt", "trading"], controller.environment()))
            controller.finish(controller.start("resume", "--yes"), timeout=900).expect(0)
    (reached, verified, megabytes), (_, bare, _) = (
        map(statistics.median, zip(*laps[1:], strict=True)) for laps in (halts, asks)
    )
    yield ratio(f"{count:,} simulated nodes reached, against a bare request and reply", reached, bare, 3)
    print(f"        Every verdict is in after {verified:.1f} s")
    yield verdict("the controller, under 300 MB", f"{megabytes:.0f} MB", megabytes < 300)


def main():
    cases = {case.__name__: case for case in (installed, real, simulated)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=cases)
    parser.add_argument("--servers", type=int, default=100)
    parser.add_argument("--simulated", type=int, default=10_000)
    options = parser.parse_args()
    met = [one for name in options.cases for one in cases[name](options)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
