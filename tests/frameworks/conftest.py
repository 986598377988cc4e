"""These need `make test-frameworks`, which has an environment of its own."""

import pytest

from tests.safety.gate.conftest import folder, protocol  # noqa: F401


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    for name in (
        "OTEL_SDK_DISABLED",
        "CREWAI_DISABLE_TELEMETRY",
        "CREWAI_DISABLE_VERSION_CHECK",
        "CREWAI_TESTING",
    ):
        monkeypatch.setenv(name, "true")
