"""`killswitch pin`."""

import os

from killswitch.cli._command import subcommand
from killswitch.cli._invocation import Invocation
from killswitch.model import UsageError


@subcommand(
    examples="""
    killswitch pin
    killswitch pin > hash.txt
    """
)
def pin(run: Invocation) -> int:
    """Hash a PIN for `pin_hash`.

    Asks twice, or reads KILLSWITCH_PIN, and prints the value for `pin_hash` alone on stdout.
    """
    hashed = new_pin_hash(run)
    if run.json:
        run.emit({"success": True, "pin_hash": hashed})
        return 0
    if run.stderr.is_terminal:
        run.stderr.say("Put this in the inventory, as pin_hash:")
    return run.deliver(hashed + "\n")


def new_pin_hash(run: Invocation) -> str:
    """The hash of a PIN that is typed twice, or is in KILLSWITCH_PIN."""
    from killswitch.switch.guards import MIN_LENGTH, hash_pin

    given = os.environ.get("KILLSWITCH_PIN")
    if given and run.interactive:
        run.prompts.say("Using the PIN in KILLSWITCH_PIN.")
    chosen = given or run.ask("New PIN: ", hidden=True)
    if chosen is None:
        raise UsageError("there is no terminal to ask on; put the PIN in KILLSWITCH_PIN")
    if len(chosen) < MIN_LENGTH:
        raise UsageError(f"the PIN is too short; use {MIN_LENGTH} characters or more")
    if not given and run.ask("Again: ", hidden=True) != chosen:
        raise UsageError("the two PINs differ; try again")
    return hash_pin(chosen)
