"""Logins that begin before the halt has been imported. A wrapper around `ssh` records every one."""

import os
import shutil
from pathlib import Path

import pytest

from killswitch import KillSwitch, headstart
from killswitch.paths import state_root
from tests.fleet import wait_until
from tests.safety.rig import entry, succeeded


def _children():
    return set(Path("/proc/thread-self/children").read_text().split())


class Desk:
    def __init__(self, fleet, folder):
        self.fleet, self._log = fleet, folder / "logins"
        self.bot = fleet.server("a").daemon("bot")
        wrapper = folder / "ssh"
        wrapper.write_text(f'#!/bin/sh\necho "$$:$HOOK" >>{self._log}\nexec {shutil.which("ssh")} "$@"\n')
        wrapper.chmod(0o755)

    def write(self, **sections):
        self.path = self.fleet.inventory(daemons={"bot": entry(self.bot)}, **sections)
        self.switch = KillSwitch.from_file(self.path)
        return self

    def rehearse(self):
        self.switch.status()
        return self.take_logins()

    def take_logins(self):
        lines = self._log.read_text().split() if self._log.exists() else []
        self._log.unlink(missing_ok=True)
        return [line.split(":") for line in lines]

    def head_start(self):
        return headstart.logins(str(self.path), self.path.read_bytes())

    def begins_any(self):
        before = _children()
        with self.head_start():
            return bool(_children() - before)

    def logged_in(self):
        wait_until(lambda: self.bot.server.pids("^sh -s"), "the login")


@pytest.fixture
def desk(fleet, tmp_path, monkeypatch):
    made = Desk(fleet, tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return made


def test_a_halt_takes_over_the_login_which_has_no_secret(desk, monkeypatch):
    monkeypatch.setenv("HOOK", "secret")
    desk.write(notify={"ops": {"webhook": "${HOOK}"}}).rehearse()
    succeeded(desk.switch.halt(2, dry_run=True))
    with desk.head_start():
        desk.logged_in()
        assert desk.bot.running
        succeeded(desk.switch.halt(2))
    assert desk.bot.gone
    assert [secret for _, secret in desk.take_logins()] == [""]


def test_a_login_that_the_halt_would_make_otherwise_is_not_used_and_is_ended(desk, monkeypatch):
    desk.write().rehearse()
    with desk.head_start():
        desk.logged_in()
        monkeypatch.setenv("SSH_AUTH_SOCK", "")
        succeeded(desk.switch.halt(2))
        (guess, _), _ = desk.take_logins()
        assert guess in _children()
    assert desk.bot.gone
    assert guess not in _children()


@pytest.mark.parametrize("change", ["inventory", "damage", "mode"])
def test_nothing_begins_from_a_stale_damaged_or_shared_file(desk, change):
    desk.write().rehearse()
    assert desk.begins_any()
    (kept,) = Path(state_root(), ".inventories").glob("*.logins")
    if change == "inventory":
        desk.write(live_drills=True)
    elif change == "damage":
        kept.write_bytes(kept.read_bytes()[:-9])
    else:
        kept.chmod(0o666)
    assert not desk.begins_any()


def test_nothing_begins_ahead_of_a_before_hook(desk):
    assert desk.write(hooks={"vpn": {"run": "true", "level": 2, "when": "before"}}).rehearse()
    assert not desk.begins_any()


def test_the_command_connects_early_only_where_no_guard_can_refuse(desk, controller, monkeypatch):
    desk.write()
    controller.status()
    desk.take_logins()
    controller.halt("agents", pin="wrong").expect(3)
    controller.run("halt", "trading", "--dry-run").expect(0)
    controller.halt("trading", "--only", "nowhere").expect(2)
    assert desk.take_logins() == []
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)  # Coverage would import everything first.
    run = controller.halt("trading", env={"PYTHONPROFILEIMPORTTIME": 1}).expect(0)
    assert (desk.bot.gone, len(desk.take_logins())) == (True, 1)
    imports = [line.rpartition("|")[2].strip() for line in run.stderr.splitlines()]
    assert imports.index("killswitch.headstart") < min(imports.index("click"), imports.index("dataclasses"))
