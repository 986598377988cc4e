import contextlib
import os
import signal

import pytest

from killswitch.switch.guards import hash_pin
from tests.cli.desk import PIN, Desk


@pytest.fixture(scope="session")
def pin_hash():
    return hash_pin(PIN)


@pytest.fixture(autouse=True)
def _own_signals():
    """The command installs handlers for the rest of its process's life."""
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.getsignal(number))
        yield


@pytest.fixture
def desk(tmp_path_factory, capfd, monkeypatch, pin_hash):
    with contextlib.ExitStack() as stack:
        desk = Desk(tmp_path_factory.mktemp("desk"), capfd, pin_hash, stack)
        monkeypatch.setenv("KILLSWITCH_INVENTORY", str(desk.path))
        monkeypatch.setenv("KILLSWITCH_SSH_CONFIG", os.devnull)
        monkeypatch.delenv("COLUMNS", raising=False)
        monkeypatch.delenv("NO_COLOR", raising=False)
        yield desk


@pytest.fixture
def with_pin(monkeypatch):
    monkeypatch.setenv("KILLSWITCH_PIN", PIN)
