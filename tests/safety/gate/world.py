"""Halt records and other processes, for the tests of the gate and what is built on it."""

import json
import os
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

GATE = Path(sysconfig.get_path("scripts"), "killswitch-gate")


def server_dir():
    """KILLSWITCH_DIR, made as an earlier halt would leave it."""
    folder = Path(os.environ["KILLSWITCH_DIR"])
    (folder / "halts").mkdir(parents=True, exist_ok=True)
    return folder


def gate_dir():
    return Path.home() / ".local/state/killswitch/gate"


def record(level, *assets, name="a", raw=None):
    fields = {"version": 1, "id": name, "level": level, "assets": assets, "actor": "ana@desk"}
    fields |= {"reason": "runaway orders", "started_at": "2026-12-25T02:03:14Z"}
    path = server_dir() / "halts" / f"{level}-{name}.json"
    path.write_bytes(json.dumps(fields).encode() if raw is None else raw)
    return path


def script(source, *arguments):
    return [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]


def python(source, *arguments, **options):
    """Run the source in a new interpreter, and return its stdout."""
    done = subprocess.run(script(source, *arguments), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def race(source, count=20):
    """Run `work(number)` in that many processes, released together. Returns what each returned."""
    harness = """
        import json, multiprocessing, sys
        def run(number):
            barrier.wait()
            results.put((number, work(number)))
        context, count = multiprocessing.get_context("fork"), int(sys.argv[1])
        barrier, results = context.Barrier(count), context.SimpleQueue()
        workers = [context.Process(target=run, args=(number,)) for number in range(count)]
        [worker.start() for worker in workers], [worker.join() for worker in workers]
        assert not any(worker.exitcode for worker in workers)
        print(json.dumps([value for _, value in sorted(results.get() for _ in workers)]))
    """
    return json.loads(python(textwrap.dedent(source) + textwrap.dedent(harness), count))


def descriptors_on(folder):
    """This process's descriptors on the folder, compared as the driver compares them."""
    paths = Path("/proc/self/fd").iterdir()
    return [int(path.name) for path in list(paths) if path.exists() and path.samefile(folder)]
