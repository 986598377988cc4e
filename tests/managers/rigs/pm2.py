"""The real pm2, from `make tools`."""

import json
import shutil

import pytest

from tests.fleet import require
from tests.fleet.daemons import Daemon
from tests.fleet.sandbox import which
from tests.managers.rigs.base import TOOLS, Rig

# TERM is what the samples answer. The rest keeps pm2 from looking for a newer version.
_ENVIRONMENT = {
    "PM2_KILL_SIGNAL": "SIGTERM",
    "PM2_DISABLE_VERSION_CHECK": "true",
    "PM2_DISCRETE_MODE": "true",
}


class Pm2(Rig):
    key = "pm2"

    def __init__(self, fleet, user="root", **options):
        require("node")
        if not (TOOLS / "pm2/node_modules/pm2").is_dir():
            pytest.skip("needs pm2 (make tools)")
        super().__init__(fleet, share=[TOOLS.resolve()], **options)
        self.user = user
        # As under nvm, its node is not the one on sudo's PATH.
        shutil.copy(which("node"), self.server.path("/srv/node"))
        self.server.run(["mount", "--bind", "--mkdir", TOOLS.resolve() / "pm2", "/srv/pm2"])

    def pm2(self, *arguments):
        command = ["/srv/node", "/srv/pm2/node_modules/pm2/bin/pm2", *arguments]
        return self.server.run(command, user=self.user, env=_ENVIRONMENT).stdout

    def launch(self, *apps):
        self.server.write("/srv/apps.json", json.dumps({"apps": apps}))
        self.pm2("start", "/srv/apps.json")

    def add_all(self, kinds, idle=(), **settings):
        """`settings` has further keys by app."""
        daemons = {name: Daemon(self.server, name, kind, self.user).install() for name, kind in kinds.items()}
        common = {"interpreter": "none", "kill_timeout": 600_000}
        self.launch(
            *(
                {
                    "name": name,
                    "script": one.start_command,
                    "cwd": one.folder,
                    **common,
                    **settings.get(name, {}),
                }
                for name, one in daemons.items()
            )
        )
        for name in idle:
            self.pm2("stop", name)
        return {name: daemon if name in idle else daemon.wait_until_up() for name, daemon in daemons.items()}

    def provoke(self):
        for name in ("graceful", "stubborn", "leaky"):
            self.server.write(f"/srv/{name}/changed", "")

    def value(self, name):
        return {"app": name, "user": self.user}
