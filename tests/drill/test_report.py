"""The files that a drill writes. SCREENSHOTS=folder keeps what the browser showed."""

import os
import re
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from killswitch.drill.checks import masked
from tests.drill.asking import QUICK, drill, entry, live
from tests.fleet import Controller, needs
from tests.fleet.firm import Firm

MARKUP = '<img src=x onerror="document.title=1"></ul> & \x1b[31m'
SHOWN = MARKUP.replace("\x1b", "\\x1b")


@pytest.fixture(scope="module")
def drilled(module_fleet, tmp_path_factory):
    """A live drill with one failure, and markup wherever a user can put text."""
    folder, firm = tmp_path_factory.mktemp("reports"), Firm(module_fleet)
    odd = firm.trade.daemon("odd", start=False)
    firm.trade.spawn(["/bin/dash", "-c", "/srv/odd/child 999; :", MARKUP, "--api-key", "hunter2"])
    daemons = {"odd": entry(odd, "protected", process="^/bin/dash -c /srv/odd/child")}
    path = firm.inventory(
        daemons=daemons, name="<b>staging</b>", confirmation="SHUTDOWN TEST", live_drills=True, timing=QUICK
    )
    outputs = ("--junit", folder / "drill.xml", "--report", folder / "drill.html", "--reason", MARKUP)
    return live(Controller(folder, path), *outputs, watch="500ms").expect(1), folder


def test_junit_has_a_case_for_each_step_and_counts_its_failures(drilled):
    run, folder = drilled
    root = ElementTree.parse(folder / "drill.xml").getroot()

    assert (root.get("tests"), root.get("failures")) == (str(len(run.json["steps"])), "1")
    assert {suite.get("name") for suite in root} == {"trade", "broker", "(controller)"}
    (failed,) = root.findall(".//testcase[failure]")
    assert (failed.get("classname"), failed.get("name")) == ("trade", "check: idle")
    assert "matches no process" in failed.find("failure").get("message")


def test_a_key_on_a_daemons_command_line_is_in_no_output(drilled):
    run, folder = drilled
    kept = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]

    assert "--api-key ***" in run.stdout
    assert not any(b"hunter2" in content for content in [run.stdout.encode(), *kept])


@needs("chromium")
def test_the_page_loads_nothing_keeps_text_as_text_and_draws_the_stages_in_order(drilled):
    _, folder = drilled
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((folder / "drill.html").as_uri())

        assert requests == [(folder / "drill.html").as_uri()]
        assert page.title() == "Live drill of <b>staging</b>"
        assert page.locator("img, script").count() == 0
        assert page.inner_text("body").count(SHOWN) == 1
        page.get_by_text("Every check").click()
        assert page.inner_text("body").count(SHOWN) == 2
        assert page.inner_text(".verdict") == "DRILL FAILED: trade"
        bars = page.locator(".row", has_text=re.compile(r"^\w+ btc ")).locator("i").all()
        assert [bar.get_attribute("class") for bar in bars] == ["check", "halt", "watch", "resume", "confirm"]
        lefts = [bar.bounding_box()["x"] for bar in bars]
        assert lefts == sorted(set(lefts))
        for width in (1100, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            if keep := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=f"{keep}/drill-{width}.png", full_page=True)


def test_a_refusal_is_a_failure_in_junit_and_a_lost_report_fails_a_good_drill(fleet, controller, tmp_path):
    fleet.inventory(daemons={"bot": entry(fleet.server("a").daemon("bot"))})

    live(controller, "--junit", tmp_path / "drill.xml", "--report", tmp_path / "drill.html").expect(3)
    assert "live_drills" in ElementTree.parse(tmp_path / "drill.xml").find(".//failure").text
    assert "REFUSED" in (tmp_path / "drill.html").read_text()
    drill(controller).expect(0)
    assert "was not written" in drill(controller, "--junit", "/dev/full").expect(1).stderr


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("python3 -u /srv/bot2/main.py --symbol BTC-USD", "python3 -u /srv/bot2/main.py --symbol BTC-USD"),
        ("bot --password two words --live", "bot --password *** *** --live"),
        ("bot --token=abc --size=3 API_SECRET=abc", "bot --token=*** --size=3 API_SECRET=***"),
        ("bot --db=postgres://ana:pw@db/x https://h/T0/B1", "bot --db=postgres://*** https://***"),
        ("bot AKIA0123456789ABCDEF dGhpcyBpcyBhIGtleTE=", "bot *** ***"),
        ("bot -xknown", "bot -x***"),
    ],
)
def test_a_command_line_is_shown_without_what_looks_secret(command, shown):
    assert masked(command, ["known", ""]) == shown
