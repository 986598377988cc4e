"""`killswitch token`: a new operator's token, and the hash that the inventory keeps."""

import json

import click

from killswitch.cli._command import subcommand
from killswitch.cli._invocation import Invocation
from killswitch.model import UsageError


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
    from killswitch.serve.web.tokens import hash_token, new_token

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
