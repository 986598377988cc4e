import pytest

from tests.exchanges import ENVIRONMENT


@pytest.fixture
def venue_keys(monkeypatch):
    """The stand-in exchanges' credentials, in this process's environment."""
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
