"""Daemons that no manager looks after."""

import functools
import os

from tests.fleet import wait_until
from tests.shapes.base import shape


def declare(it, bot, **keys):
    it.entry = {"process": {"match": bot.match, "start": bot.command, **keys}}


def bare(habit, it):
    declare(it, bot := it.bot(habit=habit))
    it.boot = bot.spawn
    bot.spawn()


for _habit in ("plain", "stubborn", "leaky", "forker", "graceful", "hopper"):
    shape(reboots=True, name=_habit)(functools.partial(bare, _habit))


@shape()
def retitled(it):
    """It has changed its title, as celery does, so only its pidfile leads to it."""
    bot = it.bot(habit="retitled").spawn()
    declare(it, bot, pidfile=f"{bot.folder}/pid")
    it.named = "its pidfile leads to pid"
    it.remedy = lambda: it.entry["process"].update(match=rf"^\[worker {bot.folder}\]")


@shape()
def stale_pidfile(it):
    """The pid in its file has since gone to a stranger."""
    bot, stranger = it.bot().spawn(), it.bystander("-stranger").spawn()
    (pid,) = it.server.pids(stranger.match)
    os.utime(it.server.write(f"{bot.folder}/pid", f"{it.server.inner_pid(pid)}\n"), (1, 1))
    declare(it, bot, pidfile=f"{bot.folder}/pid")


@shape()
def restart_loop(it):
    """A shell loop that the pattern does not cover starts it again."""
    bot = it.bot()
    loop = f"{bot.folder}/loop"
    it.server.write(loop, f"#!/bin/dash\nwhile :; do {bot.command}; done\n", mode=0o755)
    it.server.spawn([loop], user=it.user, cwd=bot.folder)
    declare(it, bot.wait_for(), start=loop)
    it.named = "came back"
    it.remedy = lambda: it.entry["process"].update(match=f"^/bin/dash {loop}$")


@shape("tmux")
def first_tmux_session(it):
    """The tmux server's command line holds the bot's command, and it has a stranger's session too."""
    bot, other = it.bot(habit="stubborn"), it.bystander("-other")
    for one in (bot, other):
        it.run(["tmux", "-L", it.name, "new", "-d", one.command])
        one.wait_for()
    declare(it, bot, match=f"{bot.command}$")


@shape("screen")
def first_screen_window(it):
    bot, other = it.bot(habit="stubborn"), it.bystander("-other")
    screen = f"SCREENDIR={bot.folder}/sockets screen"
    it.run(f"{screen} -dmS desk {bot.command}")
    bot.wait_for()
    it.run(f"{screen} -S desk -X screen {other.command}")
    other.wait_for()
    declare(it, bot, match=f"{bot.command}$")


def agent(it):
    declare(it, bot := it.bot().spawn())
    it.named = f"its user {it.user} still has"
    return bot


@shape(agent=True)
def agent_with_a_nohup_job(it):
    """The tool shell that started the job has ended."""
    agent(it)
    job = it.bot("-job", back=0)
    it.server.spawn(f"nohup {job.command} >/dev/null 2>&1 &", user=it.user)
    it.remedy = job.wait_for().kill


@shape("crontab", agent=True)
def agent_with_a_crontab(it):
    """No cron runs here, so the line itself stands for the orders that it would place."""
    bot = agent(it)
    it.server.run("mount -t tmpfs tmpfs /var/spool && mkdir -p /var/spool/cron/crontabs")
    it.server.run(["crontab", "-u", it.user, "-"], input=f"* * * * * {bot.command}\n")
    it.work[Scheduled(it.server, it.user)] = 0
    it.remedy = lambda: it.server.run(["crontab", "-u", it.user, "-r"])


class Scheduled:
    def __init__(self, server, user):
        self.server, self.name = server, "crontab"
        self._crontab = server.path(f"/var/spool/cron/crontabs/{user}")

    @property
    def books(self):
        return [self._crontab] if self._crontab.exists() else []


@shape("systemd", agent=True)
def agent_with_a_transient_unit(it):
    agent(it)
    job = it.bot("-job", back=0)
    uid = it.run("id -u").stdout.strip()
    it.server.systemctl("start", f"user@{uid}.service")
    wait_until(it.server.path(f"/run/user/{uid}/systemd/private").exists, "the user's manager")
    it.run(f"XDG_RUNTIME_DIR=/run/user/{uid} systemd-run --user {job.command}")
    it.remedy = job.wait_for().kill
