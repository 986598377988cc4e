"""The real Alertmanager and `killswitch serve`, with the configuration that playbooks/alerting ships."""

import contextlib
import shutil
import socket
import subprocess

import pytest
import yaml

from tests.alerts.samples import PLAYBOOKS
from tests.fleet import Controller, needs, wait_until
from tests.serve.web.rig import EVERYONE, SECRET, TRADERS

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


@pytest.fixture
def controller(rig, tmp_path):
    shipped = yaml.safe_load((PLAYBOOKS / "killswitch.yaml").read_text())
    return Controller(
        tmp_path / "controller", rig.write(serve=shipped["serve"], alerts=shipped["alerts"]).path
    )


@pytest.fixture
def serve(rig, controller):
    process = controller.start("serve", env={"PROM_HOOK": SECRET, "DATADOG_HOOK": "another"})
    try:
        wait_until(lambda: listening(rig.switch.inventory.serve.listen), "serve")
        yield
    finally:
        process.terminate()
        assert SECRET not in repr(controller.finish(process).expect(0))


def test_serve_refuses_to_start_with_a_missing_secret(controller):
    assert "PROM_HOOK is not set" in repr(controller.run("serve", env={"DATADOG_HOOK": "x"}).expect(2))


def test_an_alert_posted_to_alertmanager_ends_in_a_dead_daemon(rig, serve, alertmanager):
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
