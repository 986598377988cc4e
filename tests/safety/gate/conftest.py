import pytest

from killswitch.gate import StopProtocol, evidence
from tests.safety.gate.world import server_dir


@pytest.fixture(autouse=True)
def folder():
    yield server_dir()
    evidence.drop()


@pytest.fixture
def protocol():
    return StopProtocol()
