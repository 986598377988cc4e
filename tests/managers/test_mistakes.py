"""A manager's own mistakes must never read as a daemon that has stopped."""

import re
from pathlib import Path

import pytest

from killswitch import remote
from killswitch.inventory.sections.managers import MANAGERS
from killswitch.remote import fleet as remote_fleet
from killswitch.remote.script import library
from tests.managers.rigs.base import IMPATIENT
from tests.managers.rigs.template import InitScript, Template
from tests.safety.rig import step

FOLDER = Path(remote.__file__).parent
FILES = sorted((FOLDER / "managers").glob("*.sh"))
GUIDE = (FOLDER.parents[1] / "docs/adding-a-manager.md").read_text()
HELPERS = set(re.findall(r"\bks_\w+", GUIDE.partition("## Helpers")[2]))
VERBS = {
    "isolate",
    "check",
    "probe",
    "note",
    "stop",
    "hold",
    "kill",
    "finish",
    "release",
    "start",
    "needs",
    "claims",
    "ahead",
    "first",
    "rehearse",
}


class Misspelt(InitScript):
    verbs = (*InitScript.verbs, "kill", "finish")


class Shared(InitScript):
    shares_lane = True


@pytest.fixture
def toy(fleet, monkeypatch):
    def make(more, manager=InitScript):
        monkeypatch.setattr(remote_fleet, "library", lambda name: library(name) + more * ("template" in name))
        return Template(fleet, monkeypatch, manager)

    return make


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ('ks_set root "$template_pid"; ks_state down', "sets root to"),
        ("ks_set state stopped", "sets state to"),
    ],
)
def test_a_misspelt_field_or_state_fails_the_step(toy, words, said):
    rig = toy(f"template_probe() {{ read -r template_pid </run/bot.pid; ks_state down; {words}; }}\n")
    bot, switch = rig.add("bot"), rig.switch("bot", timing=IMPATIENT)
    found = step(switch.halt(2), "bot")
    assert (found.status, said in found.detail, bot.running) == ("failed", True, True), found
    assert [daemon.state for daemon in switch.status().daemons] == ["unknown"]


def test_a_verb_with_no_function_fails_the_step(toy):
    rig = toy("template_kil() { :; }\n", Misspelt)
    rig.add("bot", "stubborn")
    found = step(rig.switch("bot").halt(2), "bot")
    assert (found.status, "has no function template_kill" in found.detail) == ("failed", True), found


def test_a_loop_over_the_drivers_own_variable_marks_no_other_daemon(toy):
    rig = toy(
        "template_probe() { for id; do :; done; state=down; [ $name = bot ] || ks_state down; }\n", Shared
    )
    rig.add("idle", start=False)
    bot = rig.add("bot")
    result = rig.switch("idle", "bot", timing=IMPATIENT).halt(2)
    assert (step(result, "bot").status, bot.running) == ("unknown", True), step(result, "bot")


def faults(name, text):
    """Helpers that the guide does not list, and variables that are not the manager's own."""
    code = re.sub(r"(?m)^ *#.*", "", text)
    unquoted = re.sub(r"""(?s)'[^']*'|"(?:\\.|\$\([^()]*\)|[^"\\])*"|\\.|\$\{[^}]*\}""", "_", code)
    start = r"(?m)(?:^|[;&|{(]|\) |\b(?:then|do|else) )\s*(?:! )?"
    assigned = [
        word.partition("=")[0]
        for words in re.findall(start + r"((?:\w+=\S* *)+)", unquoted)
        for word in words.split()
    ]
    assigned += re.findall(r"\bfor (\w+)", unquoted)
    assigned += " ".join(re.findall(r"\bread -r ((?:\w+ ?)+)", unquoted)).split()
    foreign = {
        one for one in assigned if not one.startswith(f"{name}_") and one not in ("_", "IFS", "LC_ALL")
    }
    return foreign | set(re.findall(r"\bks_\w+", code)) - HELPERS


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_manager_calls_only_listed_helpers_and_sets_only_its_own_variables(path):
    assert faults(path.stem, path.read_text()) == set()


def test_that_check_finds_each_kind_of_fault():
    text = "toy_probe() {\n for id; do toy_x=1 state=down; done\n read -r pids <x && ks_verdict done\n}\n"
    assert faults("toy", text) == {"id", "state", "pids", "ks_verdict"}


@pytest.mark.parametrize("manager", [*MANAGERS, InitScript], ids=lambda manager: manager.kind)
def test_the_verbs_of_a_class_are_those_of_its_file(manager):
    text = library(f"managers/{manager.kind}.sh") + library("lib/rehearse_managers.sh")
    assert set(manager.verbs) == set(re.findall(rf"(?m)^{manager.kind}_(\w+)\(\)", text)) & VERBS


def test_every_helper_in_the_guide_exists():
    shell = "".join(library(f"lib/{path.name}") for path in (FOLDER / "lib").iterdir())
    assert {name for name in HELPERS if name not in shell + library("driver.sh")} == set()
