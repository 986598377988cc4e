"""A resume brings back the same bot, or refuses."""

import json
import os
from pathlib import Path

import pytest

from tests.fleet import require, wait_until
from tests.managers.contract import rehearse
from tests.safety.rig import FULL_STOP, STATE, entry, notes, step, succeeded, switch_for
from tests.shapes import Bot

ODD = {"DRY_RUN": "true", "API_KEY": "s3cr3t-0ld", "NOTE": 'it\'s $(a) \\n\n"b" `c` é %s', "EMPTY": ""}
ODD["FIX_LOGON"] = "553=desk\x01554=x\x01n\x01a\n"


@pytest.fixture
def server(fleet):
    return fleet.server("a")


def environment(daemon):
    (pid,) = daemon.pids
    return dict(one.split("=", 1) for one in Path(f"/proc/{pid}/environ").read_text().split("\0") if one)


def started(server, env=ODD, redirect="", user="trader"):
    bot = server.daemon("bot", user=user, start=False)
    server.spawn(f"exec {bot.start_command} {redirect}", user=user, cwd=bot.folder, env=env)
    return bot.wait_until_up()


@pytest.mark.parametrize(
    "tools", [{}, {"login": "ops", "sh": "bash", "without": ["mawk"]}, {"busybox": True, "without": ["mawk"]}]
)
def test_it_comes_back_with_its_variables_and_its_output_and_they_stay_on_the_server(fleet, tools):
    server = fleet.server("a", **tools)
    bot = started(server, redirect=">>/srv/bot/out 2>'/srv/bot/e rr'")
    before, switch = environment(bot), switch_for(fleet, bot)
    told = [succeeded(switch.halt(2)), succeeded(switch.halt(2)), switch.status(), switch.history()]

    holders = [p for p in server.path(STATE).rglob("*") if p.is_file() and b"s3cr3t" in p.read_bytes()]
    assert [(p.parent.name, p.stat().st_mode & 0o777, p.stat().st_uid) for p in holders] == [
        ("saved", 0o600, 0)
    ]
    told.append(resumed := succeeded(switch.resume()))

    assert environment(bot).items() >= (before.items() - {("SHLVL", before.get("SHLVL"))}) >= ODD.items()
    assert [os.readlink(f"/proc/{bot.pids[0]}/fd/{n}") for n in (1, 2)] == ["/srv/bot/out", "/srv/bot/e rr"]
    assert (resumed.warnings, list(server.path(f"{STATE}/saved").iterdir())) == ((), [])
    kept = [p.read_bytes() for p in Path(os.environ["KILLSWITCH_STATE_DIR"]).rglob("*") if p.is_file()]
    assert "s3cr3t" not in repr([told, kept])


def test_plain_starts_it_without(fleet, server):
    bot = started(server)
    switch = switch_for(fleet, entries={"bot": entry(bot, process={**bot.process, "environment": "plain"})})
    succeeded(switch.halt(2))
    assert list(server.path(f"{STATE}/saved").iterdir()) == []
    assert succeeded(switch.resume()).warnings == ()
    assert "DRY_RUN" not in environment(bot)


def test_a_start_that_the_watcher_stops_does_not_replace_it(fleet, server):
    bot = started(server)
    switch = switch_for(fleet, bot, watch=True)
    succeeded(switch.halt(2))
    server.spawn([bot.start_command], env={"DRY_RUN": "false"})
    wait_until(lambda: switch.status().daemons[0].restarts and bot.gone)
    succeeded(switch.resume())
    assert (environment(bot)["DRY_RUN"], Path(f"/proc/{bot.pids[0]}").stat().st_uid) == ("true", 2002)


@pytest.mark.parametrize("path", ["/srv/bot/.env", "/srv/secrets/bot.env"])
def test_what_was_changed_in_its_env_file_wins_and_what_overrode_that_file_stays(fleet, server, path):
    text = "\ufeffAPI_KEY='{}' # ours\r\nexport SIZE = {}\r\nDRY_RUN=false\r\nPAPER_KEY=live\r\n{}"
    bot = server.daemon("bot", user="trader", start=False)
    os.utime(server.write(path, text.format("s3cr3t-0ld", 5, "GONE=1\nBUILT=x\n"), mode=0o600), (1, 1))
    if path.startswith("/srv/bot"):
        os.chown(server.path(path), 2002, 2002)
    server.spawn(
        ["/srv/bot/start"],
        user="trader",
        cwd="/srv/bot",
        env={**ODD, "SIZE": "5", "PAPER_KEY": "paper", "GONE": "1", "BUILT": "x"},
    )
    bot.wait_until_up()
    switch = switch_for(fleet, bot, env_files=[{"servers": "a", "path": "/srv/secrets/*.env"}])
    succeeded(switch.halt(2))
    server.path(path).write_text(text.format("n3w", 1, "BUILT=$OTHER\n"))
    succeeded(switch.resume())
    found = {
        name: environment(bot).get(name)
        for name in ("API_KEY", "SIZE", "DRY_RUN", "PAPER_KEY", "GONE", "BUILT")
    }
    assert list(found.values()) == ["n3w", "1", "true", "paper", None, None]


def test_a_secret_that_was_rotated_before_a_full_stop_wins(fleet, server):
    bot = started(server)
    later = server.write("/srv/bot/.env", "API_KEY=n3w\nDRY_RUN=false\n", user="trader").stat().st_mtime + 60
    os.utime(server.path("/srv/bot/.env"), (later, later))
    switch = switch_for(fleet, bot, env_files=[{"servers": "a", "path": "/srv/bot/.env"}])
    succeeded(switch.halt(**FULL_STOP))
    succeeded(switch.resume(pin=FULL_STOP["pin"]))
    assert (environment(bot)["API_KEY"], environment(bot)["DRY_RUN"]) == ("n3w", "true")


def test_an_env_file_that_leads_to_another_users_secret_is_not_read(fleet, server):
    bot = started(server)
    own = server.write("/srv/bot/.env", "API_KEY=s3cr3t-0ld\n", user="trader")
    switch = switch_for(fleet, bot)
    succeeded(switch.halt(2))
    server.write("/srv/root.env", "API_KEY=roots\n", mode=0o600)
    own.unlink()
    own.symlink_to("/srv/root.env")
    succeeded(switch.resume())
    assert environment(bot)["API_KEY"] == "s3cr3t-0ld"


def test_one_that_a_title_has_overwritten_is_warned_of(fleet, server):
    bot = Bot(server, "bot", "retitled").spawn()
    process = {"match": r"^\[worker /srv/bot\]", "start": bot.command}
    switch = switch_for(fleet, entries={"bot": {"servers": "a", "role": "trading", "process": process}})
    assert "environment cannot be read" in json.dumps(step(rehearse(switch), "bot").data)
    succeeded(switch.halt(2))
    assert switch.resume(dry_run=True).warnings == (
        "on a, the environment of bot could not be read at the halt, so it starts without those variables",
    )
    succeeded(switch.resume())
    assert bot.books


def test_a_start_that_drops_variables_is_undone(fleet, server):
    require("tmux")
    server.run("tmux new -d sleep 999", user="trader")
    bot = started(server)
    process = {**bot.process, "start": f"tmux new -d {bot.start_command}"}
    switch = switch_for(fleet, entries={"bot": entry(bot, process=process)})
    succeeded(switch.halt(2))
    assert f"dropped {len(ODD)} of its environment variables" in step(switch.resume(), "bot").detail
    wait_until(lambda: bot.gone)
    succeeded(switch_for(fleet, bot).resume())
    assert (environment(bot)["DRY_RUN"], notes(server)) == ("true", [])


@pytest.mark.parametrize(("stay_up", "restored"), [(None, False), ("100ms", True)])
def test_it_has_to_stay_up_for_three_seconds(fleet, server, stay_up, restored):
    bot = server.daemon("bot")
    entries = {"bot": entry(bot, process={**bot.process, "start": "/srv/bot/daemon 2.5"})}
    switch = switch_for(
        fleet, entries=entries, timing={"settle": "0s", "stay_up": stay_up, "deadline": "30s"}
    )
    succeeded(switch.halt(2))
    assert step(switch.resume(), "bot").ok == restored


def test_a_unit_that_systemd_keeps_restarting_is_not_restored(fleet):
    require("systemd")
    server = fleet.server("a", systemd=True)
    bot = server.service("bot", service="RestartSec=0")
    entries = {"bot": {"servers": "a", "role": "trading", "systemd": "bot"}}
    switch = switch_for(fleet, entries=entries, timing={"stay_up": "3s", "deadline": "30s"})
    succeeded(switch.halt(2))
    server.write(bot.start_command, "#!/bin/dash\nexec /srv/bot/daemon 0.7\n", mode=0o755)
    assert "started, then exited" in step(switch.resume(), "bot").detail
