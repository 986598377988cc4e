import pytest


@pytest.fixture
def without_ansible(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
