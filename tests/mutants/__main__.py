"""Mutation testing: python -m tests.mutants {python,shell}

It works on copies of the checkout. Each mutant faces some of the tests that run its line. For the shell
it first prints which lines no test runs.
"""

import argparse
import collections
import functools
import multiprocessing
import os
import pickle
import random
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import coverage
import pytest

from tests.fleet import enter_sandbox, sandbox
from tests.fleet.server import CHECKOUT
from tests.mutants import python, shell

PATIENCE = 40


def run_suites(arguments, checkout, **variables):
    """The seconds that each test took, for those that passed."""
    command = [sys.executable, "-m", "pytest", "-n4", "--dist=loadgroup", "--durations=0", "-vv", *arguments]
    done = subprocess.run(command, cwd=checkout, env=os.environ | variables, capture_output=True, text=True)
    seconds = collections.Counter()
    for took, test in re.findall(r"(?m)^([\d.]+)s (?:setup|call) +(.*)$", done.stdout):
        seconds[test] += float(took)
    print(*re.findall(r"(?m)^(?:FAILED|ERROR) .{,250}", done.stdout), done.stdout.splitlines()[-1], sep="\n")
    return {test: seconds[test] for test in re.findall(r"(?m)\] PASSED (.*?) ?$", done.stdout)}


def survey_python(folder):
    """For each source line, the tests that run it, quickest first."""
    data = str(folder / "coverage")
    options = ["--cov", "--cov-context=test", "--cov-report="]
    seconds = run_suites([*options, *python.SUITES], CHECKOUT, COVERAGE_FILE=data)
    (measured := coverage.CoverageData(data)).read()
    return {
        (path, line): sorted({test.rpartition("|")[0] for test in tests} & seconds.keys(), key=seconds.get)
        for path in python.sources()
        for line, tests in measured.contexts_by_lineno(str(CHECKOUT / path)).items()
    }


def survey_shell(folder):
    copy, running = copy_checkout(folder / "probed"), collections.defaultdict(set)
    # The servers share the checkout, and each of their users must be able to write here.
    (hits := copy / "hits").mkdir()
    hits.chmod(0o777)
    places = shell.add_probes(copy, hits)
    assert run_suites([shell.CONTROL], copy, PYTHONPATH=str(copy)), "the probes break a halt"
    seconds = run_suites(shell.SUITES, copy, PYTHONPATH=str(copy))
    tests = shell.read_hits(hits, places)
    shell.report(places, tests)
    for place, some in zip(places, tests, strict=True):
        running[place] |= some & seconds.keys()
    return {place: sorted(some, key=seconds.get) for place, some in running.items()}


def copy_checkout(copy):
    shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".*"))
    (copy / ".tools").symlink_to(CHECKOUT / ".tools")
    return copy


def opponents(mutant, running):
    """The quickest test, then those that run the rarest lines near it, or in a function that it calls."""
    tests, bearing = running.get((mutant.path, mutant.line), []), collections.Counter()
    called = shell.lines_of(frozenset(re.findall(r"\w+", mutant.before)))
    for (path, line), others in running.items():
        distance = 0 if (path, line) in called else abs(line - mutant.line) if path == mutant.path else None
        for test in others if distance is not None else ():
            bearing[test] += 1 / len(others) / (2 + distance) ** 2
    return tests[:1] + sorted(tests[1:], key=bearing.__getitem__, reverse=True)


def first_failure(folder, trial):
    """The mutant, if there is one, and the first of the tests that fails, if any does."""
    mutant, tests = trial
    copy = folder / str(os.getpid())
    if not copy.exists():
        copy_checkout(copy)
    if mutant:
        original = (copy / mutant.path).read_text()
        (copy / mutant.path).write_text(mutant.apply(original))
    done = _run(copy, tests)
    if mutant:
        (copy / mutant.path).write_text(original)
    assert done.returncode not in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.NO_TESTS_COLLECTED), mutant
    begun = re.findall(r"(?m)^(tests/\S+?::\w[^\n]*?) (?:PASSED|FAILED|ERROR|$)", done.stdout) or tests[:1]
    return mutant, begun[-1] if done.returncode else None


def _run(copy, tests):
    """In a sandbox of its own, since a mutant may kill every process that it sees."""
    env = {name: value for name, value in os.environ.items() if name != sandbox.MARKER}
    plugins = ["-p", "pytest_asyncio.plugin", "-p", "pytest_timeout", "--disable-plugin-autoload"]
    options = ["-xv", "--tb=no", "-rN", f"--timeout={PATIENCE}", f"--basetemp={copy}.tmp"]
    command = [sys.executable, "-m", "pytest", *options, *plugins, *tests]
    return subprocess.run(
        command, cwd=copy, env=env | {"PYTHONPATH": str(copy)}, capture_output=True, text=True
    )


def survey(options, folder):
    kept = options.survey or folder / "survey"
    if not kept.exists():
        kept.write_bytes(
            pickle.dumps((survey_shell if options.language == "shell" else survey_python)(folder))
        )
    return pickle.loads(kept.read_bytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("language", choices=["python", "shell"])
    parser.add_argument(
        "--survey", type=Path, help="keep which tests run each line in this file, and reuse it"
    )
    parser.add_argument("--against", nargs="+", metavar="TEST", help="face these tests, and make no survey")
    parser.add_argument("--sample", type=int, help="try only this many, chosen with a fixed seed")
    parser.add_argument("--match", default="", help="try only those whose FILE:LINE matches")
    parser.add_argument("--tests", type=int, default=14, help="the most tests that one mutant faces")
    options = parser.parse_args()
    enter_sandbox()
    os.chdir(CHECKOUT)
    language = {"python": python, "shell": shell}[options.language]
    every = [one for path in language.sources() for one in language.mutants(path, Path(path).read_text())]
    chosen = [one for one in every if re.search(options.match, f"{one.path}:{one.line}")]
    chosen = random.Random(1).sample(chosen, min(options.sample or len(chosen), len(chosen)))
    catches = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("fork").Pool(5) as pool:
        running = {} if options.against else survey(options, Path(folder))
        trials = [(one, options.against or opponents(one, running)[: options.tests]) for one in chosen]
        for mutant in (mutant for mutant, tests in trials if not tests):
            print(f"NOT RUN {mutant}")
        trials = [trial for trial in trials if trial[1]]
        judge = functools.partial(first_failure, Path(folder))
        for mutant, test in pool.imap_unordered(judge, trials):
            catches[test].append(mutant)
            print(f"caught {mutant}  by {test}" if test else f"SURVIVED {mutant}", flush=True)
        catches.pop(None, None)
        for _, test in pool.map(judge, [(None, [test]) for test in catches]):
            for mutant in catches.pop(test, ()):
                print(f"VOID {mutant}, because {test} fails with no mutant")
    caught = sum(map(len, catches.values()))
    print(f"{caught} caught of {len(chosen)} tried, out of {len(every)}")


if __name__ == "__main__":
    main()
