"""Where the controller keeps its files."""

import os

VARIABLE = "KILLSWITCH_INVENTORY"
PLACES = ("~/.config/killswitch/killswitch.yaml", "/etc/killswitch/killswitch.yaml", "./killswitch.yaml")
"""Where the inventory is looked for, after -i and that variable."""


def state_root() -> str:
    """The folder that holds every inventory's journal and audit log."""
    chosen = os.environ.get("KILLSWITCH_STATE_DIR") or "~/.local/state/killswitch"
    return os.path.abspath(os.path.expanduser(chosen))
