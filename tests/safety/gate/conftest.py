import pytest

from killswitch.gate import StopProtocol, halts
from tests.safety.gate.world import server_dir


@pytest.fixture(autouse=True)
def folder():
    yield server_dir()
    halts.drop_evidence()


@pytest.fixture
def protocol():
    return StopProtocol()
