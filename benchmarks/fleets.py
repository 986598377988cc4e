"""A halt on servers as they really are: busy, with many units, far away, or under supervisord.

    python -m benchmarks.fleets [busy] [units] [far] [supervisor] [orders]

Run it as root. Each figure is the median of the rounds, after one that is not counted.
Exit 1 if a target is missed.
"""

import os
import statistics
import subprocess
import sys
import time

from benchmarks.peers import KILL, peers, ssh_config
from benchmarks.stage import NAMES, staged, usage_of, verdict
from tests.fleet import wait_until
from tests.fleet.controller import COMMAND
from tests.fleet.distance import Distant
from tests.fleet.orders import OrderCounter
from tests.managers.rigs.supervisor import Supervisor

ROUNDS = 5
ROUND_TRIP = 0.15
UNIT = "[Unit]\nStartLimitIntervalSec=0\n[Service]\nExecStart={}\nRestart=always\n"


def medians(*laps, rounds=ROUNDS):
    """The laps take turns."""
    taken = [[lap() for lap in laps] for _ in range(rounds + 1)]
    return map(statistics.median, zip(*taken[1:], strict=True))


def ratio(claim, ours, theirs, most):
    return verdict(
        f"{claim}, at most {most}x",
        f"{ours:.3f} s, {theirs:.3f} s, {ours / theirs:.2f}x",
        ours <= most * theirs,
    )


def busy():
    with staged(1) as stage:
        (server,), controller = stage.servers, stage.controller("armed")
        (calm,) = medians(lambda: stage.armed_halt(controller).death)
        server.spawn("for _ in $(seq 2500); do sleep 987 & done; wait")
        wait_until(lambda: len(server.pids("^sleep 987")) == 2500, timeout=120)
        (crowded,) = medians(lambda: stage.armed_halt(controller).death)
        yield ratio("armed, 2,500 other processes against none", crowded, calm, 1.5)
        # With a daemon down, every check leads to a whole look.
        stage.start_daemons()
        stage.daemons[0].kill()
        with stage.serving(controller):
            shell, began = min(server.pids("^sh -s$")), time.monotonic()
            before = usage_of(shell, children=True)[0]
            time.sleep(90)
            share = (usage_of(shell, children=True)[0] - before) / (time.monotonic() - began)
        yield verdict("serve's work there, under 1% of a core", f"{share:.2%}", share < 0.01)


def units(count=100):
    with staged(1, names=[f"bot{number}" for number in range(count)], systemd=True) as stage:
        (server,), names = stage.servers, [daemon.name for daemon in stage.daemons]
        for daemon in stage.daemons:
            server.write(f"/etc/systemd/system/{daemon.name}.service", UNIT.format(daemon.start_command))
        stage.start = lambda server: server.systemctl("start", *names)
        daemons = {name: {"servers": "all", "role": "trading", "systemd": name} for name in names}
        controller = stage.controller("armed", daemons=daemons)
        bare = server.argv(["systemctl", "stop", "--no-block", *names])
        ours, theirs = medians(
            lambda: stage.armed_halt(controller).death, lambda: stage.lap(bare, None).death
        )
        yield ratio(f"armed, {count} units against systemctl", ours, theirs, 1.5)


def far():
    with staged(1) as stage, Distant(stage.servers[0], ROUND_TRIP) as distant:
        (server,) = stage.servers
        controller = stage.controller("cold", servers={server.name: distant.entry})
        bare = ["ssh", "-F", ssh_config(stage), distant.address, KILL]
        ours, theirs = medians(lambda: stage.halt(controller).death, lambda: stage.lap(bare, None).death)
        yield ratio("cold at 150 ms, against ssh", ours, theirs, 1.05)
        stage.lap([COMMAND, "halt", "trading"], controller.environment())
        before, began = server.log.read_text().count("Accepted "), time.monotonic()
        controller.resume().expect(0)
        took, logins = time.monotonic() - began, server.log.read_text().count("Accepted ") - before
        yield verdict("a resume there logs in once", f"{logins}, in {took:.2f} s", logins == 1)


def supervisor():
    calls = {}
    for count in (2, 8):
        with staged(0) as stage:
            rig = Supervisor(stage.fleet)
            names = list(rig.add_all({f"bot{number}": "plain" for number in range(count)}))
            counter = rig.count_clients()
            controller = stage.controller("cold", daemons={name: rig.entry(name) for name in names})
            controller.halt("trading").expect(0)
            calls[count] = counter()
    figure = f"{calls[2]} for 2 programs, {calls[8]} for 8"
    yield verdict("a constant number of supervisor clients", figure, calls[8] <= calls[2] + 1)


def orders():
    """Three servers with a bot each, which orders every 10 ms and ends at TERM."""
    with staged(3, names=()) as stage, OrderCounter() as venue:
        (command, match), *_ = [venue.bot(server, NAMES[0], stubborn=False) for server in stage.servers]
        daemons = {"bot": {"servers": "all", "role": "trading", "process": match}}
        armed, cold = (stage.controller(name, daemons=daemons) for name in ("armed", "cold"))

        def count(argv, env):
            began = time.monotonic()
            subprocess.run(argv, env=env, check=True, capture_output=True)
            time.sleep(0.2)
            assert not any(server.pids(match) for server in stage.servers)
            return len(venue.since(NAMES[0], began))

        def start():
            for server in stage.servers:
                server.spawn(f"echo $$ >/run/bots.pid; exec {command}")
            time.sleep(0.5)

        def halt(controller):
            late = count([COMMAND, "halt", "trading"], controller.environment())
            controller.resume("--leave-down", "bot").expect(0)
            return late

        def with_serve():
            with stage.serving(armed):
                return halt(armed)

        laps = {"killswitch, armed": with_serve, "killswitch, cold": lambda: halt(cold)}
        found = {name: one for name, one in peers(stage).items() if os.path.exists(one[0][0])}
        laps |= {name: lambda one=one: count(*one) for name, one in found.items()}
        late = dict(
            zip(laps, medians(*(lambda lap=lap: start() or lap() for lap in laps.values())), strict=True)
        )
    figure = ", ".join(f"{name} {number:g}" for name, number in late.items())
    yield verdict(
        "armed lets the fewest orders through", figure, min(late, key=late.get) == "killswitch, armed"
    )


def main():
    cases = {case.__name__: case for case in (busy, units, far, supervisor, orders)}
    met = [one for name in sys.argv[1:] or cases for one in cases[name]()]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
