"""--only, --wait, fence, retired, last and the fleet's timeline."""

import shlex

from tests.fleet import Controller, wait_until
from tests.fleet.firm import RUNNING, STOPPED_AT, TOKENS


def test_only_halts_one_region_and_the_record_says_so(firm, controller, colleague):
    firm.inventory(servers={"trade": {"groups": ["london"]}})

    controller.halt("trading", "--only", "london").expect(0)

    assert firm.running() == RUNNING - {"btc", "eth"}
    assert firm.records(firm.broker) == []
    assert [halt["only"] for halt in colleague.status().expect(0).json["halts"]] == [["london"]]
    assert {daemon["server"] for daemon in colleague.status("--only", "broker").json["daemons"]} == {"broker"}


def test_only_a_registry_revokes_its_tokens_and_stops_nothing(firm, controller):
    controller.halt("all", "--only", "agents").expect(0)

    assert firm.tokens_revoked()
    assert firm.running() == RUNNING
    controller.resume("--restore-tokens").expect(0)
    assert firm.tokens() == TOKENS


def test_an_unknown_only_is_a_usage_error_and_does_nothing(firm, controller):
    result = controller.run("halt", "trading", "--only", "trde").expect(2)

    assert "trade" in result.stderr
    assert firm.running() == RUNNING


def test_a_canary_can_be_resumed_first(firm, controller):
    controller.halt("trading").expect(0)

    controller.resume("--only", "broker").expect(0)
    assert firm.running() == RUNNING - {"btc", "eth"}
    assert controller.status().json["active_level"] == 2

    controller.resume().expect(0)
    assert firm.running() == RUNNING
    assert controller.status().expect(0).json["active_level"] == 0


def test_wait_retries_until_the_missing_server_is_back(firm, controller):
    away = firm.fleet.server("away", systemd=True)
    bot = away.service("bot")
    firm.inventory(daemons={"bot": {"servers": "away", "role": "trading", "systemd": "bot"}})
    away.power_off()

    running = controller.start("halt", "trading", "--wait", "--json")
    wait_until(lambda: firm.running() == RUNNING - STOPPED_AT[2])
    assert running.poll() is None
    away.reboot()

    result = controller.finish(running).expect(0)
    assert bot.gone
    assert firm.records(away) == [f"2-{result.json['halt_id']}.json"]


def fence_steps(result):
    return [(step["server"], step["status"]) for step in result.steps(kind="hook", name="fence")]


def power_switch(server):
    """It really cuts the power, and really looks. An init ends only after all else in its server."""
    off = f"! grep -qs '^State:.[^Z]' /proc/{server.pid}/status"
    return {"run": f"kill -KILL {server.pid}", "verify": off}


def test_a_fence_cuts_off_only_the_server_that_could_not_be_verified(firm, controller):
    fences = {server.name: {"fence": power_switch(server)} for server in (firm.trade, firm.broker)}
    fences["trade"]["port"] = 2222
    firm.inventory(servers=fences)

    result = controller.halt("trading").expect(0)

    assert fence_steps(result) == [("trade", "done")]
    assert firm.running() == {"scout", "api"}


def test_a_fence_that_verify_does_not_confirm_counts_for_nothing(firm, controller, tmp_path):
    fence = {**power_switch(firm.trade), "run": shlex.join(["touch", str(tmp_path / "ran")]), "timeout": "2s"}
    firm.inventory(servers={"trade": {"port": 2222, "fence": fence}})

    result = controller.halt("trading").expect(1)

    assert (tmp_path / "ran").exists()
    assert fence_steps(result) == [("trade", "failed")]
    assert result.step("btc")["status"] in ("unknown", "failed")
    assert firm["btc"].running


def test_a_retired_server_is_still_tried_and_shown_but_fails_no_run(firm, controller):
    firm.inventory(servers={"trade": {"retired": "sold in May"}})
    controller.halt("trading").expect(0)
    assert firm["btc"].gone

    firm.trade.power_off()

    assert controller.halt("trading").expect(0).step("btc")["status"] == "unknown"
    assert "trade" in controller.run("halt", "trading").expect(0).stdout
    controller.status().expect(0)
    controller.resume().expect(0)
    assert firm["maker"].running


def test_a_last_daemon_outlives_the_others_and_starts_before_them(fleet, controller):
    server = fleet.server("trade")
    gateway, bot = server.daemon("gateway", "graceful"), server.daemon("bot", "graceful")
    needy = {**bot.process, "start": f"pgrep -f '{gateway.match}' >/dev/null && exec {bot.start_command}"}
    slow = {**gateway.process, "start": f"sleep 0.3; exec {gateway.start_command}"}
    daemons = {"gateway": {"last": True, "process": slow}, "bot": {"process": needy}}
    common = {"servers": "trade", "role": "trading", "grace": "20s"}
    fleet.inventory(daemons={name: {**common, **entry} for name, entry in daemons.items()})

    controller.halt("trading").expect(0)
    assert server.path("/srv/bot/finished").stat().st_mtime <= gateway.termed_at
    assert gateway.gone

    controller.resume().expect(0)
    assert bot.running


def test_the_fleet_log_is_one_timeline_of_every_controller(firm, controller, colleague, tmp_path):
    first = controller.halt("asset", "BTC-USD", "--reason", "bad feed").expect(0).json["halt_id"]
    second = colleague.halt("agents", "--reason", "it spread").expect(0).json["halt_id"]
    colleague.resume().expect(0)
    newcomer = Controller(tmp_path / "newcomer", controller.inventory)

    entries = newcomer.run("log", "--fleet", "--json").expect(0).json["entries"]

    assert [entry["at"] for entry in entries] == sorted(entry["at"] for entry in entries)
    assert {(entry["halt_id"], entry["server"]) for entry in entries} == {
        (halt, server) for halt in (first, second) for server in ("trade", "broker")
    }
    screen = newcomer.run("log", "--fleet", "--halt", second).expect(0).stdout
    assert "it spread" in screen
    assert "scout" in screen
    assert "bad feed" not in screen
    undone = {(e["halt_id"], e["detail"]) for e in entries if e["event"] == "undo"}
    assert {(first, "btc: done"), (second, "scout: done")} <= undone
    assert (first, "scout: done") not in undone


def test_a_controller_that_is_killed_once_it_has_signalled_has_logged_the_halt(fleet, controller):
    bot = fleet.server("a").daemon("bot", "forker")
    daemons = {"bot": {"servers": "a", "role": "trading", "process": bot.process, "grace": "20s"}}
    fleet.inventory(daemons=daemons)
    halting = controller.start("halt", "trading", "--reason", "cut short")
    wait_until(bot.server.path("/srv/bot/termed").exists, "the signal")
    halting.kill()
    controller.finish(halting)

    (logged,) = controller.run("log", "--json").expect(0).json["entries"]
    assert (logged["event"], logged["reason"]) == ("halt_started", "cut short")
