"""An Ansible inventory read by `ansible-inventory`, which also knows plugins, scripts and vaults."""

import json
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from killswitch.init.ansible.graph import Graph
from killswitch.init.ansible.tree import read_tree

PROGRAM = "ansible-inventory"
_PATIENCE = 120
_LOSSES = r"Skipping (unexpected )?(key )?\S+( in group \S+)?|[Ff]ound (a )?duplicate (dict|mapping) key \S+"
_SETTINGS = {
    # Left alone, it warns of a file that it cannot read, prints the rest and exits 0.
    "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "true",
    "ANSIBLE_INVENTORY_UNPARSED_FAILED": "true",
    "ANSIBLE_NOCOLOR": "true",
    "PYTHONUTF8": "1",
}


class Failed(Exception):
    """It gave no inventory. Its own words are left out, because they quote lines that may hold passwords."""


def ask_ansible(path: Path, environment: Mapping[str, str]) -> Graph:
    """Raises Failed."""
    graph = Graph()
    try:
        done = subprocess.run(
            [PROGRAM, "--list", "--inventory", os.path.abspath(path)],
            env={**environment, **_SETTINGS},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE,
            check=True,
        )
        read_tree(json.loads(done.stdout, object_hook=lambda one: one.get("__ansible_unsafe", one)), graph)
    except subprocess.CalledProcessError as error:
        raise Failed(f"exit {error.returncode}") from None
    except subprocess.TimeoutExpired:
        raise Failed(f"no answer in {_PATIENCE}s") from None
    except (OSError, ValueError) as error:
        raise Failed(getattr(error, "strerror", None) or "its answer cannot be used") from None
    said = " ".join(done.stderr.decode(errors="replace").split())
    graph.notes += [f"{PROGRAM} says: {found[0]}" for found in re.finditer(_LOSSES, said)]
    return graph
