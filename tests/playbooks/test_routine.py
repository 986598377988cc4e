"""The weekly drill, and the jobs that ask the gate."""

import json
import re
import subprocess
from xml.etree import ElementTree

import pytest
import yaml

from tests.drill.asking import QUICK, entry
from tests.fleet import PIN, needs
from tests.fleet.controller import COMMAND
from tests.playbooks.reading import CHECKOUT, PLAYBOOKS, blocks, environment, typed

GATE = f"""#!/usr/bin/python3 -B
import sys
sys.path.insert(0, "{CHECKOUT}")
from killswitch.gate.command import main
sys.exit(main())
"""
JOB = '#!/bin/sh\necho "${0##*/}" >>/tmp/ran.$USER\n'


def test_the_drills_by_hand_and_in_ci(fleet, controller):
    bot = fleet.server("trade").daemon("bot")
    sections = {"daemons": {"bot": entry(bot)}, "live_drills": True, "timing": QUICK}
    fleet.inventory(**sections)
    plain, live, _ = blocks("weekly-drill.md")
    first = bot.pids

    typed(controller, plain).expect(0)
    assert "DRILL PASSED" in (controller.home / "drill.html").read_text()
    assert bot.pids == first
    assert "stop trading: bot" in typed(controller, live).expect(0).stdout
    assert (second := bot.pids) not in ([], first)

    fleet.inventory(controller.home / "staging.yaml", name="staging", **sections)
    steps = yaml.safe_load((PLAYBOOKS / "drill/github-actions.yml").read_text())["jobs"]["drill"]["steps"]
    (step,) = (step for step in steps if "run" in step)
    secrets = {name: value.replace("${{ secrets.STAGING_PIN }}", PIN) for name, value in step["env"].items()}
    job = ["bash", "-ec", step["run"]]
    subprocess.run(
        job, env=environment(controller, **secrets), cwd=controller.home, stdin=subprocess.DEVNULL, check=True
    )
    assert bot.pids not in ([], second)
    assert ElementTree.parse(controller.home / "drill.xml").getroot().get("failures") == "0"


@needs("systemd")
def test_the_timer_is_set_and_its_service_passes_or_fails_with_the_drill(fleet):
    desk = fleet.server("desk", systemd=True)
    bot = desk.daemon("bot")
    inventory = {"version": 1, "name": "prod", "pin_hash": "none", "registries": "none"}
    inventory |= {"servers": {"desk": {"local": True}}, "daemons": {"bot": entry(bot)}}
    desk.write("/etc/killswitch/killswitch.yaml", json.dumps(inventory))
    desk.write("/etc/killswitch/serve.env", "HOME=/srv/home/root\nKILLSWITCH_STATE_DIR=/srv/state\n")
    desk.install("killswitch", f'#!/bin/sh\nexec {COMMAND} "$@"\n')

    desk.run(f"set -e\n{blocks('weekly-drill.md')[-1]}", cwd=CHECKOUT)

    assert desk.show("killswitch-drill.timer", "NextElapseUSecRealtime").startswith("Tue ")
    assert "DRILL PASSED" in desk.read("/var/log/killswitch/drill.html")
    bot.kill()
    assert desk.systemctl("start", "killswitch-drill.service", check=False).returncode
    assert "DRILL FAILED" in desk.read("/var/log/killswitch/drill.html")


@pytest.fixture
def servers(fleet, controller):
    """`halted` holds a halt of BTC-USD. `free` is the control."""
    both = fleet.boot(["halted", "free"])
    for server in both:
        server.install("killswitch-gate", GATE)
        for name in ("rebalance", "research", "restart"):
            server.write(f"/srv/bots/{name}", JOB, mode=0o755)
    fleet.inventory(daemons={"bot": entry(both[0].daemon("bot"))}, timing=QUICK)
    controller.halt("asset", "BTC-USD", "--only", "halted").expect(0)
    return both


def ran(server, user):
    path = server.path(f"/tmp/ran.{user}")
    return path.read_text().split() if path.exists() else []


def test_cron_jobs_and_a_deploy_do_not_run_during_a_halt(servers):
    halted, free = servers
    job, deploy, _ = blocks("respect-a-halt.md")
    table = (PLAYBOOKS / "respect/bots.cron").read_text()
    path = re.search(r"^PATH=(.*)", table, re.MULTILINE)[1]
    lines = re.findall(r"^(?:[\d*/]+ ){5}(\w+) (.*)", table, re.MULTILINE)
    assert ("trader", job.strip()) in lines

    for server in servers:
        for user, command in lines:
            server.run(command, user=user, env={"PATH": path}, check=False)
    codes = [server.run(deploy, cwd=CHECKOUT, check=False).returncode for server in servers]

    assert (ran(halted, "trader"), ran(free, "trader")) == (["research"], ["rebalance", "research"])
    assert (codes, ran(halted, "root"), ran(free, "root")) == ([2, 0], [], ["restart"])
    assert [server.path("/srv/bots/current").is_symlink() for server in servers] == [False, True]


@needs("ansible-playbook")
def test_ansible_leaves_out_a_halted_server(servers, fleet, controller):
    halted, free = servers
    settings = {
        "ansible_user": "root",
        "ansible_python_interpreter": "/usr/bin/python3",
        "ansible_ssh_private_key_file": fleet.key,
        "ansible_ssh_args": f"-F /dev/null -o UserKnownHostsFile={fleet.known_hosts}",
        "ansible_pipelining": "true",
    }
    hosts = [f"{server.name} ansible_host={server.address}" for server in servers]
    rows = ["[traders]", *hosts, "[traders:vars]", *(f"{key}={value}" for key, value in settings.items())]
    (controller.home / "hosts.ini").write_text("\n".join(rows))
    (controller.home / "playbooks").symlink_to(PLAYBOOKS)

    run = typed(controller, f"LC_ALL=C.UTF-8 {blocks('respect-a-halt.md')[-1]}").expect(2)

    assert "BTC-USD" in run.stdout
    assert (ran(halted, "root"), ran(free, "root")) == ([], ["restart"])
