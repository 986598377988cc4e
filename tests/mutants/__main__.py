"""Mutation testing of the plan and the switch: python -m tests.mutants [--sample N] [--match REGEX]

It works on copies of the checkout. Each mutant faces some of the safety tests that run its line.
"""

import argparse
import collections
import functools
import multiprocessing
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import coverage
import pytest

from tests.fleet import enter_sandbox
from tests.fleet.server import CHECKOUT
from tests.mutants.changes import mutants

SUITES = [f"tests/safety/{name}" for name in ("switch", "armed", "driver", "fence", "hooks")]
SUITES += ["tests/safety/actions/venues/test_halt.py"]
PATIENCE = 40


def survey(folder):
    """For each source line, the tests that run it, quickest first."""
    data = folder / "coverage"
    options = ["-q", "-n4", "--cov", "--cov-context=test", "--cov-report=", "--durations=0", "-vv"]
    env = {**os.environ, "COVERAGE_FILE": str(data)}
    done = subprocess.run([sys.executable, "-m", "pytest", *options, *SUITES], env=env, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()[-5000:]
    seconds = collections.Counter()
    for took, test in re.findall(r"(?m)^([\d.]+)s (?:setup|call) +(.*)$", done.stdout.decode()):
        seconds[test] += float(took)
    (measured := coverage.CoverageData(data)).read()
    return {
        (path, line): sorted({test.rpartition("|")[0] for test in tests if test}, key=seconds.__getitem__)
        for path in sources()
        for line, tests in measured.contexts_by_lineno(str(CHECKOUT / path)).items()
    }


def opponents(mutant, running):
    """The two quickest tests, then those with most to do nearby that few other tests do."""
    tests, bearing = running.get((mutant.path, mutant.line), []), collections.Counter()
    for (path, line), others in running.items():
        if path == mutant.path:
            for test in others:
                bearing[test] += 1 / len(others) / (3 + abs(line - mutant.line))
    return tests[:2] + sorted(tests[2:], key=bearing.__getitem__, reverse=True)


def sources():
    return ["killswitch/plan.py", *sorted(map(str, Path("killswitch/switch").glob("*.py")))]


def is_caught(folder, trial):
    """With no mutant, whether the tests fail by themselves."""
    mutant, tests = trial
    copy = folder / str(os.getpid())
    if not copy.exists():
        shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".*"))
    if mutant:
        original = (copy / mutant.path).read_text()
        (copy / mutant.path).write_text(mutant.apply(original))
    if not (child := os.fork()):
        os._exit(_run(copy, tests))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if mutant:
        (copy / mutant.path).write_text(original)
    assert code not in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.NO_TESTS_COLLECTED), mutant
    return mutant, bool(code)


def _run(copy, tests):
    os.chdir(copy)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    sys.path[0] = os.environ["PYTHONPATH"] = str(copy)
    sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
    for name in [name for name in sys.modules if name.split(".")[0] in ("tests", "killswitch")]:
        del sys.modules[name]
    plugins = ["-p", "pytest_asyncio.plugin", "-p", "pytest_timeout", "--disable-plugin-autoload"]
    return pytest.main(["-x", "--tb=no", f"--timeout={PATIENCE}", f"--basetemp={copy}.tmp", *plugins, *tests])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="try only this many, chosen with a fixed seed")
    parser.add_argument("--match", default="", help="try only those whose FILE:LINE matches")
    parser.add_argument("--tests", type=int, default=14, help="the most tests that one mutant faces")
    options = parser.parse_args()
    enter_sandbox()
    os.chdir(CHECKOUT)
    every = [mutant for path in sources() for mutant in mutants(path, Path(path).read_text())]
    chosen = [one for one in every if re.search(options.match, f"{one.path}:{one.line}")]
    chosen = random.Random(1).sample(chosen, min(options.sample or len(chosen), len(chosen)))
    caught = 0
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("fork").Pool(5) as pool:
        running = survey(Path(folder))
        trials = [(one, opponents(one, running)[: options.tests]) for one in chosen]
        for mutant in (mutant for mutant, tests in trials if not tests):
            print(f"NOT RUN {mutant}")
        trials = [trial for trial in trials if trial[1]]
        judge, used = (
            functools.partial(is_caught, Path(folder)),
            sorted({t for _, some in trials for t in some}),
        )
        controls = pool.map(judge, [(None, used[at::5]) for at in range(min(5, len(used)))])
        assert not any(dead for _, dead in controls), (
            "a test fails with no mutant, so it would catch them all"
        )
        for mutant, dead in pool.imap_unordered(judge, trials):
            caught += dead
            print(f"{'caught' if dead else 'SURVIVED'} {mutant}", flush=True)
    print(f"{caught} caught of {len(chosen)} tried, out of {len(every)}")


if __name__ == "__main__":
    main()
