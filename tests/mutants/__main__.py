"""Mutation testing of the plan and the switch: python -m tests.mutants [--sample N] [--match REGEX]

It works on copies of the checkout. Each mutant first faces a few of the safety tests that run its line.
The survivors then face all of them, many at a time.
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
from tests.mutants.changes import mutants, mutate

SUITES = [f"tests/safety/{name}" for name in ("switch", "armed", "driver", "fence", "hooks")]
SUITES += ["tests/safety/venues/test_halt.py"]
PATIENCE = 25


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


def fails(folder, group, tests):
    """Whether one of the tests fails with all these mutants in place."""
    copy = folder / str(os.getpid())
    if not copy.exists():
        shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".*"))
    originals = {one.path: (copy / one.path).read_text() for one in group}
    for path, original in originals.items():
        (copy / path).write_text(mutate(original, [one for one in group if one.path == path]))
    if not (child := os.fork()):
        os._exit(_run(copy, tests))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    for path, original in originals.items():
        (copy / path).write_text(original)
    assert code not in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.NO_TESTS_COLLECTED), group
    return bool(code)


def hunt(folder, trial):
    """Halve a group that fails until single mutants do. The workers share their catches through files."""
    group, tests = trial
    group = [one for one in group if not _mark(folder, one).exists()]
    if not (group and tests and fails(folder, group, tests)):
        return
    if len(group) == 1:
        _mark(folder, group[0]).touch()
        print(f"caught {group[0]}", flush=True)
        return
    for half in (group[: len(group) // 2], group[len(group) // 2 :]):
        hunt(folder, (half, tests))


def sweep(survivors, running):
    """Each test, with all the survivors whose lines it runs."""
    groups = collections.defaultdict(list)
    for one in survivors:
        for test in running.get((one.path, one.line), []):
            groups[test].append(one)
    return sorted(((group, [test]) for test, group in groups.items()), key=lambda trial: len(trial[0]))


def _mark(folder, mutant):
    return folder / f"{Path(mutant.path).name}-{mutant.position}"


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
    parser.add_argument("--tests", type=int, default=14, help="the most tests that one mutant faces alone")
    options = parser.parse_args()
    enter_sandbox()
    os.chdir(CHECKOUT)
    every = [mutant for path in sources() for mutant in mutants(path, Path(path).read_text())]
    chosen = [one for one in every if re.search(options.match, f"{one.path}:{one.line}")]
    chosen = random.Random(1).sample(chosen, min(options.sample or len(chosen), len(chosen)))
    with tempfile.TemporaryDirectory() as name, multiprocessing.get_context("fork").Pool(5) as pool:
        folder = Path(name)
        running = survey(folder)
        every_test = sorted({test for tests in running.values() for test in tests})
        broken = pool.map(functools.partial(fails, folder, []), [every_test[at::5] for at in range(5)])
        assert not any(broken), "a test fails in a copy with no mutant, so every mutant would look caught"

        def survivors(trials):
            pool.map(functools.partial(hunt, folder), trials, chunksize=1)
            return [one for one in chosen if not _mark(folder, one).exists()]

        left = survivors([([one], opponents(one, running)[: options.tests]) for one in chosen])
        left = survivors(sweep(left, running))
    print(*(f"SURVIVED {one}" for one in left), sep="\n")
    print(f"{len(chosen) - len(left)} caught of {len(chosen)} tried, out of {len(every)}")


if __name__ == "__main__":
    main()
