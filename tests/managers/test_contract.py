import pytest

from tests.fleet import Fleet, require
from tests.managers.contract import Contract, play
from tests.managers.rigs.base import Command, Process, Systemd
from tests.managers.rigs.containers import Docker, Podman
from tests.managers.rigs.launchd import Launchd
from tests.managers.rigs.pm2 import Pm2
from tests.managers.rigs.supervisor import Supervisor

RIGS = (Process, Command, Systemd, Supervisor, Pm2, Launchd, Docker, Podman)


@pytest.fixture(scope="module", params=RIGS, ids=lambda rig: rig.__name__.lower())
def story(request, tmp_path_factory):
    require("systemd" if request.param is Systemd else "fleet")
    with Fleet() as fleet, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILLSWITCH_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        yield play(Launchd(fleet, patch) if request.param is Launchd else request.param(fleet))


class TestContract(Contract):
    pass
