import json

from tests.drill.asking import cautions, drill
from tests.fleet import wait_until
from tests.managers.rigs.base import IMPATIENT
from tests.managers.rigs.pm2 import Pm2
from tests.safety.rig import entry, step, succeeded


def listed(rig, key):
    return [(app["name"], app["pm2_env"][key]) for app in json.loads(rig.pm2("jlist"))]


def restarts_on_a_change(rig, daemon, file):
    (before,) = daemon.pids

    def changed():
        rig.server.write(f"{daemon.folder}/{file}", "x")
        return daemon.pids not in ([], [before])

    return wait_until(changed, f"{daemon.name} to restart")


def test_a_users_watches_are_off_during_a_halt_and_back_after_it(fleet):
    rig = Pm2(fleet, user="trader", login="ops", without=["node", "nodejs"])
    rig.server.write("/srv/some/my code/x", "")
    kinds = {"whole": "plain", "some": "plain"}
    whole, some = rig.add_all(kinds, whole={"watch": True}, some={"watch": ["my code"]}).values()
    switch = rig.switch("whole", "some")

    assert step(succeeded(switch.halt(1, assets=["BTC"])), "some").held
    succeeded(switch.halt(2))
    assert listed(rig, "watch") == [("whole", False), ("some", False)]
    assert (whole.pids, some.pids) == ([], [])

    succeeded(switch.resume())
    assert listed(rig, "watch") == [("whole", True), ("some", ["my code"])]
    assert restarts_on_a_change(rig, whole, "x")
    assert restarts_on_a_change(rig, some, "my code/x")


def test_cron_and_a_saved_list_are_not_held_and_only_running_instances_return(fleet, controller):
    rig = Pm2(fleet)
    settings = {"many": {"instances": 3, "exec_mode": "fork"}, "cron": {"cron_restart": "0 0 29 2 *"}}
    many = rig.add_all({"many": "plain"}, **settings)["many"]
    rig.pm2("stop", "1")
    rig.pm2("save")
    cron = rig.add_all({"cron": "plain"}, **settings)["cron"]
    switch = rig.switch("many", "cron", watch=True)
    assert "cron_restart" in cautions(drill(controller))["a cron"]

    result = succeeded(switch.halt(2))
    assert (many.pids, cron.pids) == ([], [])
    assert (step(result, "many").held, "resurrect" in step(result, "many").detail) == (False, True)
    assert (step(result, "cron").held, "cron_restart" in step(result, "cron").detail) == (False, True)

    succeeded(switch.resume())
    assert [status for _, status in listed(rig, "status")] == ["online", "stopped", "online", "online"]


def test_a_dead_pm2_is_unknown_is_not_started_and_its_protected_app_is_spared(fleet):
    rig = Pm2(fleet)
    bot, guard = rig.add_all({"bot": "plain", "guard": "plain"}).values()
    stray = rig.server.daemon("stray")
    rig.server.run('kill -KILL "$(cat ~/.pm2/pm2.pid)"')
    wait_until(lambda: not rig.server.pids("God Daemon"))
    greedy = entry(stray, process="^/srv/(guard|stray)/daemon ")
    entries = {"guard": rig.entry("guard", "protected"), "greedy": greedy}

    result = rig.switch("bot", entries=entries, timing=IMPATIENT).halt(2)

    assert step(result, "bot").status == "unknown"
    assert (bot.running, guard.running, stray.running) == (False, True, False)
    assert rig.server.pids("God Daemon") == []
