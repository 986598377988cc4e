"""Revoking many tokens, against a bare UPDATE that saves the old values.

    python -m benchmarks.tokens [--tokens N] [--rounds N]

Each figure is the median of the rounds. The inventory has the default time limits.
Exit 1 if the target is missed.
"""

import argparse
import contextlib
import os
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.stage import verdict
from tests.fleet.controller import COMMAND

INVENTORY = """
name: tokens
pin_hash: none
registries: {agents: {sqlite: work.db, level: 3}}
"""
FILL = """
CREATE TABLE agent_registry (id INTEGER PRIMARY KEY, name TEXT, auth_token_hash TEXT UNIQUE);
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {})
INSERT INTO agent_registry SELECT i, 'agent' || i, lower(hex(randomblob(32))) FROM n;
"""
BARE = """
BEGIN IMMEDIATE;
CREATE TABLE saved AS SELECT id, auth_token_hash FROM agent_registry;
UPDATE agent_registry SET auth_token_hash = 'revoked!' || lower(hex(randomblob(28)));
COMMIT;
"""
LIVE = "SELECT count(*) FROM agent_registry WHERE auth_token_hash NOT LIKE 'revoked!%'"


def lap(folder, argv):
    """The seconds and the megabytes of a command, on a fresh copy of the database."""
    shutil.copy(folder / "fresh.db", folder / "work.db")
    os.sync()
    env = {**os.environ, "KILLSWITCH_STATE_DIR": str(folder / "state")}
    began = time.perf_counter()
    process = subprocess.Popen(argv, cwd=folder, env=env, stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    took = time.perf_counter() - began
    with contextlib.closing(sqlite3.connect(folder / "work.db")) as database:
        assert (process.returncode, database.execute(LIVE).fetchone()) == (0, (0,))
    return took, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "killswitch.yaml").write_text(INVENTORY)
        subprocess.run(["sqlite3", folder / "fresh.db", FILL.format(options.tokens)], check=True)
        commands = ([COMMAND, "halt", "agents"], ["sqlite3", "work.db", BARE])
        laps = [[lap(folder, argv) for argv in commands] for _ in range(options.rounds)]
    (ours, megabytes), (bare, _) = (
        map(statistics.median, zip(*one, strict=True)) for one in zip(*laps, strict=True)
    )
    figure = f"{ours:.1f} s and {megabytes:.0f} MB, {bare:.1f} s, {ours / bare:.2f}x"
    return not verdict(f"{options.tokens:,} tokens, at most 3x a bare UPDATE", figure, ours <= 3 * bare)


if __name__ == "__main__":
    sys.exit(main())
