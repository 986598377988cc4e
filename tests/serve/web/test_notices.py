"""Notices from real halts. They are here for the rig's daemons."""

import json
import socket

from killswitch import Level
from killswitch.cli import main
from tests.serve.web.rig import EVERYONE, PIN, TRADERS


def test_a_dead_notifier_is_reported_and_changes_neither_the_halt_nor_its_exit_code(rig, receiver, capfd):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        dead = {"slack": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        rig.write(notify={"dead": dead, "live": {"webhook": receiver.url}})
        assert main(["halt", "trading", "-i", str(rig.path), "--json"]) == 0
    assert "notifier dead was not told: no answer within 3s" in json.loads(capfd.readouterr().out)["warnings"]
    assert (rig.running(), receiver.posts[0].json["result"]["success"]) == (EVERYONE - TRADERS, True)


def test_the_incident_stays_open_until_the_last_halt_is_resumed(rig, receiver):
    def actions():
        return [post.json["event_action"] for post in receiver.posts]

    switch = rig.write(notify={"pager": {"pagerduty": "key", "url": receiver.url}}).switch
    switch.halt(Level.ASSET, assets=["BTC-USD", "ETH-USD"])
    switch.halt(Level.AGENTS, pin=PIN)
    assert switch.resume(to=2, pin=PIN).success
    assert switch.resume(assets="BTC-USD").success
    assert actions() == ["trigger", "trigger"]
    switch.resume()
    assert actions() == ["trigger", "trigger", "resolve"]
