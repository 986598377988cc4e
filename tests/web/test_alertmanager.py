"""The real Alertmanager, with the configuration that playbooks/alerting ships."""

import contextlib
import shutil
import socket
import subprocess

import pytest
import yaml

from tests.alerts.samples import PLAYBOOKS
from tests.fleet import needs, wait_until
from tests.web.rig import EVERYONE, SECRET, TRADERS

pytestmark = needs("sandbox", "prometheus-alertmanager", "amtool")

ADDRESS = ("127.0.0.1", 19093)


def amtool(*words):
    command = ["amtool", "--alertmanager.url=http://{}:{}".format(*ADDRESS), *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def listening(address):
    with contextlib.suppress(OSError), socket.create_connection(address):
        return True
    return False


@pytest.fixture
def alertmanager(tmp_path):
    shutil.copy(PLAYBOOKS / "alertmanager.yml", tmp_path)
    (tmp_path / "killswitch.secret").write_text(f"{SECRET}\n")
    command = [
        "prometheus-alertmanager",
        f"--config.file={tmp_path}/alertmanager.yml",
        f"--storage.path={tmp_path}/data",
        "--web.listen-address={}:{}".format(*ADDRESS),
        "--cluster.listen-address=",
    ]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: listening(ADDRESS), "Alertmanager")
            yield
        finally:
            process.kill()


def test_an_alert_posted_to_alertmanager_ends_in_a_dead_daemon(rig, alertmanager, monkeypatch):
    for name in ("PROM_HOOK", "DATADOG_HOOK"):
        monkeypatch.setenv(name, SECRET)
    shipped = yaml.safe_load((PLAYBOOKS / "killswitch.yaml").read_text())
    rig.start(serve=shipped["serve"], alerts=shipped["alerts"])
    amtool("alert", "add", "DiskFilling", "severity=page")
    amtool("alert", "add", "SpreadBlowout", "killswitch=asset", "symbol=BTC-USD")
    wait_until(lambda: rig.running() == EVERYONE - {"btc-bot"}, "the BTC bot to die")
    amtool("alert", "add", "Runaway", "killswitch=trading")
    wait_until(lambda: rig.running() == EVERYONE - TRADERS, "every trader to die")
    assert [(halt["actor"], halt["reason"]) for halt in rig.halts()] == [
        ("alert:prom", "SpreadBlowout (rule asset)"),
        ("alert:prom", "Runaway (rule trading)"),
    ]


def test_the_shipped_routes_still_page_people():
    def receivers(label):
        return amtool(
            "config", "routes", "test", f"--config.file={PLAYBOOKS}/alertmanager.yml", label
        ).strip()

    assert (receivers("killswitch=trading"), receivers("severity=page")) == ("killswitch,people", "people")
