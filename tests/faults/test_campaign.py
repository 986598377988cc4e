"""A short campaign, and proof that its judge objects to what is false."""

import os
import subprocess
import sys

import pytest

from tests.faults.__main__ import NEEDS
from tests.faults.judge import Judge, Violation
from tests.fleet import needs, untraced
from tests.fleet.firm import Firm
from tests.fleet.server import CHECKOUT

pytestmark = needs(*NEEDS)


@pytest.mark.timeout(600)
def test_a_short_campaign_finds_no_violation():
    command = [sys.executable, "-m", "tests.faults", "--seed", "1", "--scenarios", "10"]

    done = subprocess.run(command, cwd=CHECKOUT, env=untraced(os.environ), capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "10 scenarios, 0 with a violation" in done.stdout


def test_the_judge_objects_to_each_false_claim_and_to_each_loss(fleet):
    firm = Firm(fleet)
    judge = Judge(firm)
    for kind in ("record", "daemon", "registry", "env_file"):
        step = {"kind": kind, "name": "btc", "server": "trade", "status": "already"}
        with pytest.raises(Violation, match=r"^1: .*absent"):
            judge.check_halt({"halt_id": "none", "level": 4, "success": False, "steps": [step]})
    with pytest.raises(Violation, match=r"^3"):
        judge.check_all_stopped()
    judge.check_bystanders()
    judge.check_all_restored()

    firm["watchdog"].kill()

    with pytest.raises(Violation, match=r"^2"):
        judge.check_bystanders()
    with pytest.raises(Violation, match=r"^3"):
        judge.check_all_restored()
