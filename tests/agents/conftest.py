from tests.safety.gate.conftest import folder, protocol  # noqa: F401
