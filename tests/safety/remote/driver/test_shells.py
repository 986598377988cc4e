"""The same halt and resume under each shell, awk and way of reading the process table."""

from pathlib import Path

import pytest

from killswitch.remote import script
from tests.fleet import needs, wait_until
from tests.safety.rig import FULL_STOP, PIN, STATE, entry, notes, step, succeeded, switch_for

pytestmark = needs("busybox", "mawk", "original-awk")

SERVERS = {
    "dash and gawk": {"without": ["mawk"]},
    "bash and mawk": {"sh": "bash", "awk": "mawk"},
    "busybox": {"busybox": True, "without": ["mawk"]},
    "an awk that stops at NUL": {"awk": "original-awk", "without": ["mawk"]},
    "sudo": {"login": "ops"},
}


@pytest.fixture
def no_proc(monkeypatch):
    """The driver as it runs on a machine with no /proc."""
    real = script.library
    patched = lambda name: real(name).replace("ks_proc=/proc", "ks_proc=/no-proc")  # noqa: E731
    monkeypatch.setattr("killswitch.remote.fleet.library", patched)


def halt_and_resume(fleet, server, lacking=()):
    kinds = ("plain", "stubborn", "leaky", "forker", "graceful")
    daemons = [server.daemon(kind, kind, user="trader") for kind in kinds]
    bystander, idle = server.daemon("bystander"), server.daemon("idle", start=False)
    secret = server.write("/srv/plain/.env", "KEY=1\n", mode=0o640, user="trader")
    counted = {"match": "^/srv/s[[:alpha:]]{7}/daemon\\s", "start": daemons[1].start_command}
    entries = {"stubborn": entry(daemons[1], process=counted, grace="100ms")}
    entries["graceful"] = entry(daemons[4], grace="20s")
    files = [{"servers": "a", "path": "/srv/*/.env"}]
    switch = switch_for(fleet, *daemons, idle, entries=entries, env_files=files)
    pid = bystander.pids
    server.run(" ".join(f"mount --bind /dev/null /usr/bin/{program};" for program in lacking))

    halted = succeeded(switch.halt(**FULL_STOP))
    assert [daemon.name for daemon in daemons if not daemon.gone] == []
    assert [step(halted, name).status for name in (*kinds, "idle")] == [*["done"] * 5, "already"]
    assert server.path("/srv/graceful/finished").exists()
    assert secret.read_text() == ""

    succeeded(switch.resume(pin=PIN))
    assert all(len(daemon.pids) == 1 for daemon in daemons)
    assert (bystander.pids, idle.pids) == (pid, [])
    assert secret.read_text() == "KEY=1\n"
    assert "Uid:\t2002" in Path(f"/proc/{daemons[0].pids[0]}/status").read_text()
    assert notes(server) == []


@pytest.mark.parametrize("options", SERVERS.values(), ids=SERVERS)
def test_everything_stops_and_comes_back(fleet, options):
    halt_and_resume(fleet, fleet.server("a", **options))


@pytest.mark.parametrize("lacking", [("timeout", "setsid", "setpriv"), ("setpriv", "sudo")], ids=" ".join)
def test_missing_tools_have_fallbacks(fleet, lacking):
    halt_and_resume(fleet, fleet.server("a"), lacking)


def test_ps_stands_in_for_proc(fleet, no_proc):
    halt_and_resume(fleet, fleet.server("a"))


def test_whole_seconds_do_when_sleep_takes_no_fractions(fleet):
    server = fleet.server("a")
    server.install("sleep", '#!/bin/sh\ncase $1 in *.*) exit 1 ;; esac\nexec /bin/sleep "$1"\n')
    bot = server.daemon("bot", "stubborn")
    succeeded(switch_for(fleet, bot).halt(2))
    assert bot.gone


@pytest.mark.parametrize("awk", ["exit 0", "echo ks_blind=; exit 1"])
def test_a_broken_matcher_is_unknown_and_never_already_stopped(fleet, awk):
    server = fleet.server("a")
    bot = server.daemon("bot")
    for name in ("awk", "mawk"):
        server.install(name, f"#!/bin/sh\n{awk}\n")
    switch = switch_for(fleet, bot, timing={"grace": "100ms", "deadline": "3s"})
    assert step(switch.halt(2), "bot").status == "unknown"
    assert switch.status().daemons[0].state == "unknown"
    assert bot.running


@pytest.mark.parametrize("mawk", ["exit 2", "printf mangled"])
def test_a_mawk_that_cannot_do_it_gives_way_to_awk(fleet, mawk):
    server = fleet.server("a")
    bot = server.daemon("bot")
    server.install("mawk", f"#!/bin/sh\n{mawk}\n")
    succeeded(switch_for(fleet, bot).halt(2))
    assert bot.gone


def test_a_hidden_process_table_is_unknown(fleet):
    server = fleet.server("a", login="trader")
    bot = server.daemon("bot")
    server.run("mount -o remount,hidepid=2 /proc")
    timing = {"grace": "100ms", "deadline": "3s"}
    found = step(switch_for(fleet, bot, servers={"a": {"dir": "/tmp/state"}}, timing=timing).halt(2), "bot")
    assert (found.status, "sudo" in found.detail) == ("unknown", True)


def test_a_daemon_that_this_login_may_not_signal_fails_with_the_remedy(fleet):
    bot = fleet.server("a", login="trader").daemon("bot")
    timing = {"grace": "100ms", "deadline": "3s"}
    found = step(switch_for(fleet, bot, servers={"a": {"dir": "/tmp/state"}}, timing=timing).halt(2), "bot")
    assert (found.status, "sudo" in found.detail, bot.running) == ("failed", True, True)


@pytest.mark.parametrize("shell", ["dash", "bash", "busybox"])
def test_the_script_finishes_after_the_connection_is_gone(fleet, controller, shell):
    server = fleet.server("a", **({} if shell == "dash" else {"sh": shell}))
    bot, second = server.daemon("bot", "forker"), server.daemon("second", "stubborn")
    secret = server.write("/srv/.env", "KEY=1\n")
    entries = {"second": entry(second, last=True)}
    switch_for(fleet, bot, entries=entries, env_files=[{"servers": "a", "path": "/srv/.env"}])
    running = controller.start("halt", "all", "--confirm", FULL_STOP["confirmation"], pin=PIN)
    wait_until(server.path("/srv/bot/termed").exists, "the first signal")
    running.kill()
    running.communicate()
    server.cut_connections()
    wait_until(lambda: bot.gone and second.gone, "the daemons to go")
    wait_until(lambda: secret.exists() and not secret.read_text(), "the lock")
    wait_until(lambda: not server.pids("^sh -s$"), "the script to end")
    (note,) = [name for name in notes(server) if "env_file" in server.read(f"{STATE}/undo/{name}")]
    assert len(server.read(f"{STATE}/undo/{note}").splitlines()) == 2
