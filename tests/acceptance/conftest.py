import pytest

from tests.fleet import Controller, require
from tests.fleet.firm import Firm


@pytest.fixture
def firm(fleet):
    require("sqlite3")
    return Firm(fleet)


@pytest.fixture
def colleague(controller, tmp_path):
    """A second controller, which shares only the inventory with the first."""
    return Controller(tmp_path / "colleague", controller.inventory)
