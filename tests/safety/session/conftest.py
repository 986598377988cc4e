import pytest

from killswitch.session import Operator, Session
from tests.safety.gate.conftest import folder, protocol  # noqa: F401


@pytest.fixture
def operator():
    return Operator("ana")


@pytest.fixture
def session():
    return Session("scribe")
