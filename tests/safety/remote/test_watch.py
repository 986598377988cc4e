"""The watcher's awk, on a /proc that the test writes."""

import subprocess
from pathlib import Path

import pytest

from killswitch import remote
from tests.fleet import needs

PROGRAM = Path(remote.__file__).with_name("lib") / "watch.awk"


@needs("busybox", "gawk", "mawk")
@pytest.mark.parametrize("awk", ["mawk", "gawk", "busybox awk"])
def test_it_sees_a_start_after_a_burst_of_thousands_of_forks(tmp_path, awk):
    def start(pid, command):
        (tmp_path / str(pid)).mkdir()
        (tmp_path / f"{pid}/cmdline").write_text(command)
        (tmp_path / "next").write_text(f"0.00 0.00 0.00 1/1 {pid}\n")
        (tmp_path / "next").rename(tmp_path / "loadavg")

    start(100, "idle")
    (post := tmp_path / "post").touch()
    command = [*awk.split(), "-f", PROGRAM, post, tmp_path, "100"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            watcher.stdin.write(f"100 {tmp_path}/100\n7\tpattern\t^bot$\n")
            watcher.stdin.close()
            assert watcher.stdout.readline() == "\n"
            start(7000, "idle")
            assert [watcher.stdout.readline() for _ in range(4)] == ["\n"] * 4
            start(7001, "bot")
            assert " 7\n" in watcher.stdout
        finally:
            post.unlink()
        watcher.stdout.read()
    assert watcher.returncode == 0
