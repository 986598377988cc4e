"""An operator's machine: the installed `killswitch` command, with a home and a journal of its own."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.fleet.fleet import PHRASE, PIN

COMMAND = Path(sys.executable).with_name("killswitch")


@dataclass(frozen=True)
class Run:
    code: int
    stdout: str
    stderr: str

    def __repr__(self):
        return f"exit {self.code}\n{self.stdout}\n{self.stderr}"

    @property
    def json(self):
        return json.loads(self.stdout)

    def steps(self, **wanted):
        """The steps of a `--json` result that have these values."""
        return [step for step in self.json["steps"] if wanted.items() <= step.items()]

    def step(self, name, server=None):
        """The one step with this name."""
        found = self.steps(name=name, **({"server": server} if server else {}))
        assert len(found) == 1, self
        return found[0]

    def expect(self, code):
        assert self.code == code, self
        return self


class Controller:
    def __init__(self, folder, inventory=None):
        self.home = Path(folder, "home")
        self.state = Path(folder, "state")
        self.inventory = inventory
        self.home.mkdir(parents=True, exist_ok=True)

    def environment(self, pin=None, extra=None):
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("KILLSWITCH_")}
        own = {
            "HOME": self.home,
            "KILLSWITCH_STATE_DIR": self.state,
            "KILLSWITCH_INVENTORY": self.inventory,
            "KILLSWITCH_PIN": pin,
            **(extra or {}),
        }
        return inherited | {key: str(value) for key, value in own.items() if value is not None}

    def start(self, *arguments, pin=None, env=None):
        """Start the command in a session of its own, with no terminal."""
        return subprocess.Popen(
            [COMMAND, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=self.environment(pin, env),
            cwd=self.home,
            start_new_session=True,
        )

    def finish(self, process, timeout=90):
        """Wait for what `start` began. A traceback always fails the test."""
        with process:
            try:
                output = process.communicate(timeout=timeout)
            finally:
                process.kill()
        run = Run(process.returncode, *output)
        assert "Traceback (most recent call last)" not in run.stdout + run.stderr, run
        return run

    def run(self, *arguments, pin=None, env=None):
        return self.finish(self.start(*arguments, pin=pin, env=env))

    def halt(self, level, *arguments, **options):
        """`halt --json`, past its guards."""
        phrase = ["--confirm", PHRASE] if level in ("all", 4) else []
        return self.run("halt", level, *arguments, *phrase, "--json", **{"pin": PIN, **options})

    def resume(self, *arguments, **options):
        return self.run("resume", *arguments, "--yes", "--json", **{"pin": PIN, **options})

    def status(self, *arguments):
        return self.run("status", *arguments, "--json")


def untraced(environment):
    """The same, but a Python started in it is not measured for coverage."""
    return {name: value for name, value in environment.items() if not name.startswith("COVERAGE")}
