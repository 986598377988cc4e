"""Whatever has become of the screen, the halt happens, and its exit code is true."""

import contextlib
import os
import signal
import subprocess

import pytest

from killswitch.journal import Journal
from tests.cli.desk import COMMAND, UNTRADING
from tests.fleet import wait_until


@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", ">/dev/full 2>&1"])
def test_a_closed_or_full_stdout_does_not_stop_a_halt(desk, redirection):
    done = subprocess.run(["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND, "halt", "trading"])

    assert done.returncode == 0
    assert desk.running() == UNTRADING
    assert len(Journal("desk").active()) == 1


def test_a_reader_that_has_gone_does_not_stop_a_halt(desk):
    reader, writer = os.pipe()
    os.close(reader)
    halt = desk.spawn("halt", "trading", stdout=writer, stderr=writer)
    os.close(writer)

    assert halt.wait(60) == 0
    assert desk.running() == UNTRADING


@pytest.mark.parametrize("blocking", [True, False])
def test_a_stalled_reader_delays_only_the_report(desk, blocking):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writer, b"\n" * 4096)
    os.set_blocking(writer, blocking)
    halt = desk.spawn("halt", "trading", stdout=writer)
    os.close(writer)

    with open(reader) as pipe:
        wait_until(lambda: any(e.get("success") for e in Journal("desk").read_log(None)), "the halt to end")
        assert desk.running() == UNTRADING
        assert "HALT COMPLETE" in pipe.read()
    assert halt.wait(60) == 0


def test_a_halt_outlives_its_terminal(desk):
    gate = desk.folder / "go"
    wait = f"until [ -e {gate} ]; do sleep 0.02; done"
    desk.write(hooks={"pause": {"level": 2, "when": "after", "run": wait, "timeout": "60s"}})
    terminal = desk.terminal("halt", "trading")
    terminal.expect("Waiting for hook pause")

    terminal.ptyproc.fileobj.close()
    gate.touch()

    assert terminal.wait() == 0
    assert desk.running() == UNTRADING


def test_an_ascii_locale_does_not_stop_a_halt(desk):
    desk.write(name="bürö")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    halt = desk.spawn("halt", "trading", "--reason", "naïve", env=environment, stdout=subprocess.PIPE)

    assert halt.communicate(timeout=60)[0].startswith(b"b\\xfcr\\xf6  ")
    assert halt.returncode == 0
    assert desk.running() == UNTRADING
    assert Journal("bürö").active()[0].reason == "naïve"


def test_wait_tells_a_log_file_what_it_is_retrying(desk):
    desk.add_server("far")
    halt = desk.spawn("halt", "trading", "--wait", stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    assert halt.stderr.readline() == "UNKNOWN far\n"
    halt.send_signal(signal.SIGTERM)

    assert "HALT INCOMPLETE: far" in halt.communicate(timeout=60)[0]
    assert halt.returncode == 1
