import os
import subprocess
import sys

import pytest
from click.shell_completion import ShellComplete

from killswitch.cli._app import _root
from tests.fleet import needs


def offers(*words):
    completions = ShellComplete(_root, {}, "killswitch", "").get_completions(list(words[:-1]), words[-1])
    return [completion.value for completion in completions]


@pytest.mark.usefixtures("desk")
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["res"], ["resume"]),
        (["halt", "a"], ["asset", "agents", "all"]),
        (["halt", "asset", "b"], ["BTC-USD"]),
        (["halt", "trading", "--only", ""], ["office", "here"]),
        (["resume", "--asset", "E"], ["ETH-USD"]),
        (["resume", "--leave-down", "s"], ["scout"]),
        (["-i", "/nowhere", "status", "--only", ""], []),
    ],
)
def test_tab_offers_what_fits(words, expected):
    assert offers(*words) == expected


@needs("bash")
def test_bash_completes_from_the_inventory_on_the_command_line(desk):
    script = f"""
        eval "$(_KILLSWITCH_COMPLETE=bash_source killswitch)"
        COMP_WORDS=(killswitch -i {desk.path} halt asset E) COMP_CWORD=5
        _killswitch_completion killswitch
        echo "${{COMPREPLY[@]}}"
    """
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    environment = os.environ | {"PATH": path, "KILLSWITCH_INVENTORY": "/nowhere"}

    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True) == "ETH-USD\n"
