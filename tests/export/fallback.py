"""An exported script, run with nothing on its PATH but ssh and the POSIX utilities that it names."""

import os
import shutil
import subprocess
from dataclasses import dataclass

from killswitch.export.script import render
from killswitch.inventory import load
from tests.fleet import PHRASE

UTILITIES = ("awk", "date", "id", "od", "sleep", "stty", "tr", "uname")
SHELLS = {"dash": "mawk", "bash": "gawk", "busybox": "busybox"}
"""Each with the awk that it is tried with."""


@dataclass(frozen=True)
class Ran:
    code: int
    text: str

    def __repr__(self):
        return f"exit {self.code}\n{self.text}"

    def __contains__(self, words):
        """Wherever the lines were wrapped."""
        return words in " ".join(self.text.split())

    def expect(self, code, *phrases):
        assert self.code == code, self
        assert all(phrase in self for phrase in phrases), self
        assert ("HALT COMPLETE" in self) <= (code == 0), self
        return self


class Fallback:
    def __init__(self, folder, inventory, shell="dash"):
        self.path, self.temp, self.bin = folder / "halt.sh", folder / "temp", folder / "bin"
        self.path.write_bytes(render(load(inventory)))
        self.temp.mkdir()
        self.bin.mkdir()
        programs = {name: "busybox" if shell == "busybox" else name for name in UTILITIES}
        for name, program in {**programs, "sh": shell, "awk": SHELLS[shell], "ssh": "ssh"}.items():
            if found := shutil.which(program):
                (self.bin / name).symlink_to(found)

    def environment(self, **extra):
        own = {"PATH": self.bin, "TMPDIR": self.temp, "HOME": self.temp, "LOGNAME": "ana", "COLUMNS": 40}
        return {
            name: str(value) for name, value in {**own, "KILLSWITCH_SSH_CONFIG": os.devnull, **extra}.items()
        }

    def start(self, *arguments, **extra):
        return subprocess.Popen(
            [self.bin / "sh", self.path, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self.environment(**extra),
            start_new_session=True,
        )

    def finish(self, process):
        with process:
            try:
                text = process.communicate(timeout=100)[0].decode()
            finally:
                process.kill()
        return Ran(process.returncode, text)

    def run(self, *arguments, **extra):
        return self.finish(self.start(*arguments, **extra))

    def full_stop(self):
        return self.run("all", "--confirm", PHRASE)

    @property
    def log(self):
        """The only one."""
        (path,) = self.temp.glob("killswitch-halt-*.log")
        return path


def trader(daemon, **more):
    """A sample daemon as the inventory lists it."""
    return {"servers": daemon.server.name, "role": "trading", "process": daemon.process, **more}
