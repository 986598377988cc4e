"""A server whose pid 1 is the real systemd. It sees none of this machine's units."""

import os

from tests.fleet.daemons import Daemon
from tests.fleet.image import put
from tests.fleet.processes import wait_until
from tests.fleet.server import Server

_EMPTY_TARGETS = ["sysinit", "basic", "shutdown", "sockets", "timers", "paths", "multi-user"]
_SSHD = "[Service]\nExecStart=/usr/sbin/sshd -D -e\nKillMode=process\n"
_USER_MANAGER = """\
[Service]
Type=notify
User=%i
Slice=user-%i.slice
RuntimeDirectory=user/%i
RuntimeDirectoryMode=0700
Environment=XDG_RUNTIME_DIR=/run/user/%i
ExecStart=/lib/systemd/systemd --user
Delegate=yes
KillMode=mixed
"""
_HIDDEN = ["system-generators", "user-generators", "user-environment-generators", "system.conf.d"]


class SystemdServer(Server):
    on_disk = (*Server.on_disk, "/lib/systemd/system", "/lib/systemd/user")
    namespaces = (*Server.namespaces, "--cgroup")

    def __init__(self, fleet, name, **options):
        super().__init__(fleet, name, **options)
        for target in _EMPTY_TARGETS:
            self.write(f"/lib/systemd/system/{target}.target", "[Unit]\nDefaultDependencies=no\n")
        for target in [*_EMPTY_TARGETS, "default"]:
            self.write(f"/lib/systemd/user/{target}.target", "[Unit]\nDefaultDependencies=no\n")
        self.write("/lib/systemd/system/sshd.service", _SSHD)
        self.write("/lib/systemd/system/user@.service", _USER_MANAGER)
        self._enable("sshd.service", None)
        put(self.disk / "etc/machine-id", f"{self.number:032x}\n")

    def systemctl(self, *arguments, user=None, check=True):
        """Ask the system's manager, or a user's."""
        if user is None:
            return self.run(["systemctl", *arguments], check=check)
        bus = {"XDG_RUNTIME_DIR": f"/run/user/{self.uids[user]}"}
        return self.run(["systemctl", "--user", *arguments], user=user, env=bus, check=check)

    def show(self, unit, key="ActiveState", *, user=None):
        return self.systemctl("show", "--value", "-p", key, unit, user=user).stdout.strip()

    def unit(self, name, text, *, user=None, enable=True, start=True):
        """Write any unit file; by default it is started now and at each boot."""
        if user:
            self._enable(f"user@{self.uids[user]}.service", None)
            self.systemctl("start", f"user@{self.uids[user]}.service")
        self.write(f"{_unit_folder(user)}/{name}", text)
        if enable:
            self._enable(name, user)
        if user:
            self.run(["chown", "-R", f"{user}:", f"/srv/home/{user}"])
        self.systemctl("daemon-reload", user=user)
        if start:
            self.systemctl("start", name, user=user)

    def service(self, name, kind="plain", *, user=None, unit="", service="", enable=True, start=True):
        """A sample daemon as NAME.service with Restart=always. `unit` and `service` add lines."""
        daemon = Daemon(self, name, kind, user or "root").install()
        text = (
            f"[Unit]\nStartLimitIntervalSec=0\n{unit}\n"
            f"[Service]\nExecStart={daemon.start_command}\nRestart=always\n{service}\n"
        )
        self.unit(f"{name}.service", text, user=user, enable=enable, start=start)
        return daemon.wait_until_up() if start else daemon

    def wait_until_idle(self, *, user=None):
        """Until the manager has no job left, as after a boot."""
        wait_until(lambda: not self.systemctl("list-jobs", "--no-legend", user=user).stdout.strip(), "jobs")

    def _enable(self, name, user):
        wants = f"{_unit_folder(user)}/{'default' if user else 'multi-user'}.target.wants"
        link = self.path(f"{wants}/{name}")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(f"../{name}")

    def _mounts(self):
        yield from super()._mounts()
        folders = (f"/lib/systemd/{name}" for name in _HIDDEN)
        yield from (("hidden", folder, "tmpfs", "ro") for folder in folders if os.path.isdir(folder))
        yield "server-cgroup", "/sys/fs/cgroup", "cgroup2", "defaults"

    def _enter_cgroup(self):
        """As a login's processes do, these lie in a scope that no unit of the test has."""
        (login := self._cgroup / "login").mkdir(exist_ok=True)
        return [*super()._enter_cgroup()[:-1], str(login)]

    def _init(self):
        # systemd would otherwise tune this machine's kernel and write to its console.
        return """
            mount --no-mtab --bind -o ro /proc/sys /proc/sys
            mount --no-mtab -o remount,bind,ro /sys
            [ ! -e /dev/console ] || mount --no-mtab --bind /dev/null /dev/console
            exec env container=test /lib/systemd/systemd --unit=multi-user.target --log-target=null \\
                --default-standard-output=null --show-status=no
        """


def _unit_folder(user):
    return f"/srv/home/{user}/.config/systemd/user" if user else "/etc/systemd/system"
