import os
import tempfile
from pathlib import Path

import pytest
import yaml

from tests.export.fallback import Fallback


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Exports the inventory at a path."""
    monkeypatch.setenv("KILLSWITCH_SSH_CONFIG", os.devnull)
    return lambda inventory, shell="dash": Fallback(Path(tempfile.mkdtemp(dir=tmp_path)), inventory, shell)


@pytest.fixture
def desk(tmp_path):
    """Writes an inventory whose one server is this machine, and whose one daemon is a file."""

    def write(**sections):
        (tmp_path / "running").touch()
        commands = {"stop": f"rm {tmp_path}/running", "status": f"test -e {tmp_path}/running || exit 3"}
        document = {
            "name": "test",
            "timing": {"settle": "10ms", "deadline": "30s"},
            "servers": {"desk": {"local": True, "address": "127.0.0.1", "port": 1, "dir": f"{tmp_path}/dir"}},
            "daemons": {
                "bot": {"servers": "desk", "role": "trading", "assets": "BTC-USD", "command": commands}
            },
            "registries": "none",
            **sections,
        }
        write.path.write_text(yaml.safe_dump({"version": 1, **document}))
        return write.path

    write.path = tmp_path / "killswitch.yaml"
    write.running = (tmp_path / "running").exists
    write.records = lambda: sorted(tmp_path.glob("dir/halts/*"))
    return write
