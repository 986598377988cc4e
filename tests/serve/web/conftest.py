import contextlib
import os
from dataclasses import replace

import pytest

from killswitch.agents.places import ServerGates
from tests.notify.receiver import Receiver
from tests.serve.web.rig import Rig


@pytest.fixture
def rig(tmp_path, monkeypatch):
    (tmp_path / "dir" / "halts").mkdir(parents=True)
    monkeypatch.setenv("KILLSWITCH_DIR", str(tmp_path / "dir"))
    with contextlib.closing(Rig(tmp_path)) as made:
        yield made


@pytest.fixture
def receiver():
    with Receiver() as running:
        yield running


@pytest.fixture(autouse=True)
def _only_this_tests_agents(monkeypatch):
    """The rig's server is this machine, on which the agents of other tests run too."""
    find = ServerGates.find

    async def find_ours(*arguments):
        found = await find(*arguments)
        return replace(
            found, folders=[one for one in found.folders if one.gate_dir.startswith(os.environ["HOME"])]
        )

    monkeypatch.setattr(ServerGates, "find", find_ours)
