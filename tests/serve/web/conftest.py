import contextlib

import pytest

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
