"""`killswitch pin` and `killswitch token`: the hashes that the inventory keeps."""

import json
import os

import click

from killswitch.cli.invocation import Invocation
from killswitch.cli.options import subcommand
from killswitch.model import UsageError
from killswitch.serve.web.auth import hash_token, new_token
from killswitch.switch.guards import MIN_LENGTH, hash_pin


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


@subcommand(
    examples="""
    killswitch token ana
    killswitch token deploy-bot --json
"""
)
@click.argument("name")
def token(run: Invocation, name: str) -> int:
    """Make an operator's token for the page and the API.

    It is shown once and stored nowhere. The inventory keeps only its hash.
    """

    if not name.strip() or not name.isprintable():
        raise UsageError("an operator's name must be one line of ordinary characters, such as ana")
    secret = new_token()
    if run.json:
        run.emit({"operator": name, "token": secret, "hash": hash_token(secret)})
        return 0
    entry = f"serve:\n  operators:\n    {json.dumps(name, ensure_ascii=False)}: {hash_token(secret)}"
    return run.deliver(
        f"The token for {name}, shown only now:\n\n{secret}\n\nAdd to the inventory:\n\n{entry}\n"
    )
