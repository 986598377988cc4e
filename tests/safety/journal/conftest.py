import subprocess

import pytest

from tests.fleet import require


@pytest.fixture(autouse=True)
def temp(tmp_path, monkeypatch):
    """The temp folder that a journal falls back to."""
    folder = tmp_path / "temp"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The state folder, which does not exist yet."""
    monkeypatch.setenv("KILLSWITCH_STATE_DIR", str(tmp_path / "state"))
    return tmp_path / "state"


class Disk:
    """A small real file system that can fill up or turn read-only, even for root."""

    def __init__(self, path):
        self.path = path

    def remount(self, mode):
        subprocess.run(["mount", "-o", f"remount,{mode}", self.path], check=True)

    def fill(self):
        with pytest.raises(OSError, match="No space"):
            (self.path / "ballast").write_bytes(bytes(1 << 20))

    def clear(self):
        (self.path / "ballast").unlink()


@pytest.fixture
def disk(root):
    require("sandbox")
    root.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", root], check=True)
    yield Disk(root)
    subprocess.run(["umount", "--lazy", root], check=True)
