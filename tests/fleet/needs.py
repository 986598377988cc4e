"""Skips that name what is missing. In CI, conftest.py turns every skip into a failure."""

import os

from tests.fleet import sandbox

_BUNDLES = {
    "fleet": ("sandbox", "sshd", "ssh", "ssh-keygen", "sudo", "nft", "dash"),
    "systemd": ("fleet", "cgroup2", "systemctl"),
}


def missing(*wanted):
    """Those of `wanted` that this machine lacks: "sandbox", "fleet", "systemd" or any program."""
    return [lack for name in wanted for lack in _lacks(name)]


def needs(*wanted):
    """A mark for a test, or for `pytestmark`."""
    import pytest

    absent = missing(*wanted)
    return pytest.mark.skipif(bool(absent), reason=f"needs {', '.join(absent)}")


def require(*wanted):
    """The same, from inside a fixture or a test."""
    import pytest

    if absent := missing(*wanted):
        pytest.skip(f"needs {', '.join(absent)}")


def _lacks(name):
    if "QUICK" in os.environ:
        return ["more time than `make quick` has"]
    if name in _BUNDLES:
        return missing(*_BUNDLES[name])
    if name == "sandbox":
        return [] if sandbox.in_sandbox() else [sandbox.obstacle() or "the sandbox"]
    if name == "cgroup2":
        return [] if sandbox.in_sandbox() and sandbox.cgroup_root() else ["a writable cgroup v2"]
    return [] if sandbox.which(name) else [name]
