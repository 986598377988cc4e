"""One local server with real daemons, and the ways in which a person runs the command."""

import contextlib
import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pexpect

from killswitch.cli import main
from tests.fleet import signal_all, wait_until
from tests.fleet.controller import Run

COMMAND = [sys.executable, "-m", "killswitch"]
PIN = "246810"
DAEMONS = {
    "btc": {"role": "trading", "assets": ["BTC-USD"]},
    "eth": {"role": "trading", "assets": ["ETH-USD"]},
    "scout": {"role": "agent"},
    "api": {"role": "service"},
    "watchdog": {"role": "protected"},
}
EVERYTHING = set(DAEMONS)
UNTRADING = EVERYTHING - {"btc", "eth"}


class Desk:
    def __init__(self, folder, capfd, pin_hash, stack):
        self.folder, self.path = folder, folder / "killswitch.yaml"
        self._capfd, self._stack = capfd, stack
        self.document = {
            "version": 1,
            "name": "desk",
            "pin_hash": pin_hash,
            "timing": {"grace": "1s", "settle": "10ms", "stay_up": "10ms", "deadline": "30s"},
            "watch": False,
            "servers": {"here": {"local": True, "dir": str(folder / "dir"), "groups": ["office"]}},
            "daemons": {name: self._daemon(name) | keys for name, keys in DAEMONS.items()},
            "registries": "none",
        }
        self.write()
        stack.callback(self._end_daemons)

    def _daemon(self, name):
        program = self.folder / name
        program.symlink_to(shutil.which("sleep"))
        self.start(name)
        return {"servers": "here", "process": {"match": f"^{program} 600$", "start": f"{program} 600"}}

    def start(self, name):
        process = subprocess.Popen([self.folder / name, "600"], cwd=self.folder, start_new_session=True)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        wait_until(lambda: name in self.running(), f"{name} to start")

    def pids(self):
        wanted = {f"{self.folder / name}\x00600\x00".encode(): name for name in DAEMONS}
        found = {}
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError, KeyError):
                found[int(path.parent.name)] = wanted[path.read_bytes()]
        return found

    def running(self):
        return set(self.pids().values())

    def _end_daemons(self):
        signal_all(self.pids(), signal.SIGKILL)

    def write(self, **keys):
        """Change top-level keys of the inventory. None removes one."""
        self.document = {key: value for key, value in (self.document | keys).items() if value is not None}
        self.path.write_text(json.dumps(self.document))

    def add_server(self, name, *, silent=False, **keys):
        """An SSH port of this test's own, which refuses connections or never answers them."""
        port = self._stack.enter_context(socket.socket())
        port.bind(("127.0.0.1", 0))
        if silent:
            port.listen()
        server = {"address": "127.0.0.1", "port": port.getsockname()[1], "transport": "asyncssh", **keys}
        self.write(servers=self.document["servers"] | {name: server})

    def run(self, *arguments):
        """In this process, with no terminal."""
        self._capfd.readouterr()
        code = main(list(map(str, arguments)))
        return Run(code, *self._capfd.readouterr())

    def spawn(self, *arguments, **options):
        process = subprocess.Popen([*COMMAND, *arguments], **{"stdin": subprocess.DEVNULL, **options})
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def terminal(self, *arguments, **variables):
        """On a terminal of 40 columns."""
        environment = os.environ | {"TERM": "xterm", **variables}
        child = Terminal(COMMAND[0], [*COMMAND[1:], *arguments], env=environment, dimensions=(20, 40))
        self._stack.callback(child.close, force=True)
        return child


class Terminal(pexpect.spawn):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options, encoding="utf-8", timeout=60)
        self.delaybeforesend = None
        self.logfile_read = io.StringIO(newline="")

    @property
    def raw(self):
        return self.logfile_read.getvalue()

    def finish(self):
        self.expect(pexpect.EOF)
        self.wait()
        assert "Traceback" not in self.raw
        return self.exitstatus

    def rows(self):
        """What stays on the screen, once the erasing is done."""
        rows = []
        for number, piece in enumerate(re.split(r"\r\x1b\[(\d+)A\x1b\[J", self.raw)):
            if number % 2:
                del rows[-int(piece) :]
            else:
                rows += re.sub(r"\x1b\[[?;\d]*[mlh]", "", piece).split("\r\n")[:-1]
        return rows
