import pytest

from killswitch.inventory import Inventory


@pytest.fixture
def inventory(tmp_path):
    return Inventory(name="test", path=tmp_path / "killswitch.yaml", secret_names=frozenset({"API_KEY"}))
