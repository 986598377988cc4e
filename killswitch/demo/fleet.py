"""The demo's fleet from outside: start it, cut a server off, run killswitch on it, and remove it."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from killswitch.demo.world import PIN, World


class DemoError(Exception):
    """The demo could not run, or the world disagreed with it."""


class DemoFleet:
    """A running host process."""

    def __init__(self, world: World, host: "subprocess.Popen[bytes]") -> None:
        self.world = world
        self.kept = False
        self._host = host

    def order(self, line: str = "") -> None:
        """Tell the host something, or nothing, and wait until it is ready again."""
        assert self._host.stdin
        assert self._host.stdout
        with contextlib.suppress(BrokenPipeError):
            self._host.stdin.write(line.encode())
        if self._host.stdout.readline() != b"ok\n":
            assert self._host.stderr
            last_words = self._host.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise DemoError(f"the demo's servers have ended ({last_words or 'they were killed'})")

    def keep(self) -> None:
        """Let the fleet outlive this process."""
        self.order("keep")
        self.kept = True

    def killswitch(self, words: list[str], output: int) -> int:
        """Run the real command on the demo's inventory, printing to `output`. Returns its exit code."""
        with subprocess.Popen(
            [sys.executable, "-m", "killswitch", *words],
            cwd=self.world.folder,
            env=self.world.environment() | {"KILLSWITCH_PIN": PIN},
            stdin=subprocess.DEVNULL,
            stdout=output,
        ) as command:
            try:
                return command.wait()
            finally:
                command.kill()  # After an interruption, or it could write into the folder once that is gone.
                command.wait()


@contextlib.contextmanager
def running() -> Iterator[DemoFleet]:
    """A fleet in a new temp folder. Unless it is kept, nothing of it remains afterwards."""
    world = World(Path(os.path.realpath(tempfile.mkdtemp(prefix="killswitch-demo-"))))
    host = subprocess.Popen(
        [sys.executable, "-m", "killswitch.demo.host", str(world.folder)],
        cwd=world.folder,
        env=world.environment(),
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is not for it: it must live to clean up.
    )
    fleet = DemoFleet(world, host)
    try:
        fleet.order()
        yield fleet
    finally:
        if fleet.kept:
            host.returncode = 0  # Not waited for, on purpose.
            for pipe in filter(None, (host.stdin, host.stdout, host.stderr)):
                pipe.close()
        else:
            host.communicate()
            world.end_daemons()  # In case the host itself was killed.
            shutil.rmtree(world.folder, ignore_errors=True)
