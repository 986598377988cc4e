"""`--now`, and a daemon that was found frozen: neither gets to act."""

import os
import signal

import pytest

from tests.fleet import require
from tests.managers.rigs.base import Process, Systemd
from tests.managers.rigs.supervisor import Supervisor
from tests.safety.rig import step, succeeded

FOR_EVER = {"grace": "1h", "settle": "100ms"}


@pytest.mark.parametrize("rig", [Process, Systemd, Supervisor])
def test_with_now_no_daemon_hears_of_it(fleet, rig):
    require("systemd", "supervisord")
    rig = rig(fleet)
    daemons = rig.add_all({kind: kind for kind in ("graceful", "stubborn", "leaky", "forker")}, ())
    switch = rig.switch(*daemons, timing=FOR_EVER)
    succeeded(switch.halt(2, now=True))
    assert [name for name, daemon in daemons.items() if not daemon.gone] == []
    assert list(rig.server.path("/srv").glob("*/termed")) == []
    succeeded(switch.resume())
    assert all(daemon.running for daemon in daemons.values())


@pytest.mark.parametrize(("rig", "freezer"), [(Process, False), (Systemd, False), (Systemd, True)])
def test_a_frozen_daemon_is_not_woken_and_its_neighbour_has_its_grace(fleet, rig, freezer):
    require("systemd")
    rig = rig(fleet)
    frozen, awake = rig.add("frozen", "graceful"), rig.add("awake", "graceful")
    if freezer:  # `systemctl freeze` needs D-Bus, which the fleet lacks, so its two effects are staged.
        rig.server.run("echo 1 >/sys/fs/cgroup/system.slice/frozen.service/cgroup.freeze")
        mark = "/^Id=frozen/,/^$/s/^FreezerState=.*/FreezerState=frozen/"
        rig.server.install(
            "systemctl", f"#!/bin/bash\nset -o pipefail\n/usr/bin/systemctl \"$@\" | sed '{mark}'\n"
        )
    else:
        os.kill(frozen.pids[0], signal.SIGSTOP)
    result = succeeded(rig.switch("frozen", "awake", timing=FOR_EVER).halt(2))
    assert step(result, "frozen").detail == "it was frozen, so it was killed with no grace"
    assert (frozen.gone, awake.gone) == (True, True)
    assert [path.parent.name for path in rig.server.path("/srv").glob("*/termed")] == ["awake"]


def test_a_kill_with_no_grace_starts_no_standby(fleet):
    require("systemd")
    rig = Systemd(fleet)
    rig.server.unit("standby.service", "[Service]\nExecStart=touch /srv/standby\n", enable=False, start=False)
    bot = rig.server.service("bot", unit="OnFailure=standby.service", service="Restart=no")
    succeeded(rig.switch("bot", timing=FOR_EVER).halt(2, now=True))
    rig.server.wait_until_idle()
    assert (bot.gone, rig.server.path("/srv/standby").exists()) == (True, False)
