import textwrap

import pytest

from killswitch.inventory import InventoryError, load

FLEET = """\
name: test
servers:
  a: {groups: [both]}
  b: {groups: [both]}
"""


class Inventories:
    """Writes one file and loads it. `fleet=True` puts a name and the servers a and b on lines 1 to 4."""

    def __init__(self, path):
        self.path = path

    def load(self, text, fleet=False):
        if isinstance(text, str):
            indented_block = text.endswith("\n" + " " * 8)
            text = (FLEET * fleet + (textwrap.dedent(text) if indented_block else text)).encode()
        self.path.write_bytes(text)
        return load(self.path)

    def problems(self, text, fleet=False):
        with pytest.raises(InventoryError) as caught:
            self.load(text, fleet)
        return caught.value.problems

    def problem(self, text, fleet=False):
        (only,) = self.problems(text, fleet)
        return only

    def daemon(self, keys):
        return self.load(f"daemons:\n  d: {{servers: a, role: trading, {keys}}}\n", fleet=True).daemons["d"]


@pytest.fixture
def files(tmp_path):
    return Inventories(tmp_path / "killswitch.yaml")
