"""`killswitch halt`."""

from collections.abc import Sequence

import click

from killswitch.cli import _complete
from killswitch.cli._command import last_good_option, only_option, reason_option, subcommand
from killswitch.cli._halting import run_halt
from killswitch.cli._invocation import Invocation
from killswitch.model import Level, UsageError

_LEVELS = """
  halt asset NAME  one asset
  halt trading     all trading
  halt agents      and the agents
  halt all         and the rest"""


@subcommand(
    examples="""
    killswitch halt asset BTC-USD
    killswitch halt trading --wait
    killswitch halt 2 --only london
    killswitch halt agents --reason loop
    killswitch halt all --dry-run
    """
)
@click.argument("word", metavar="LEVEL", required=False, shell_complete=_complete.levels)
@click.argument("assets", metavar="[ASSET]...", nargs=-1, shell_complete=_complete.asset_names)
@reason_option
@click.option("--dry-run", is_flag=True, help="Print the plan. No connection, no PIN, no change.")
@click.option("--confirm", metavar="PHRASE", help="The phrase for a full stop, in place of the prompt.")
@only_option
@click.option("--wait", is_flag=True, help="Keep retrying what failed, until all is verified.")
@last_good_option
def halt(
    run: Invocation,
    word: str | None,
    assets: tuple[str, ...],
    reason: str,
    dry_run: bool,
    confirm: str | None,
    only: tuple[str, ...],
    wait: bool,
    last_good: bool,
) -> int:
    """Stop things, and verify it.

    \b
    LEVEL is a word or its number:
      1 asset    trading in these assets
      2 trading  all trading
      3 agents   and every agent (PIN)
      4 all      and services, tokens,
                 env files (PIN, phrase)

    Running it again is safe: that is how you retry.
    """
    return run_halt(
        run,
        _level(word, assets),
        assets=assets,
        only=only,
        reason=reason,
        wait=wait,
        confirm=confirm,
        dry_run=dry_run,
        last_good=last_good,
    )


def _level(word: str | None, assets: Sequence[str]) -> Level:
    if word is None:
        raise UsageError(f"say what to halt:{_LEVELS}")
    try:
        level = Level.parse(word)
    except UsageError:
        level = Level.NONE
    if not level:
        raise UsageError(f"{word!r} is not a level; use one of:{_LEVELS}")
    if level is Level.ASSET and not assets:
        raise UsageError("name the asset, as in: halt asset BTC-USD")
    if level is not Level.ASSET and assets:
        raise UsageError(
            f"halt {level.word} takes nothing after it, but got {assets[0]!r}; use `halt asset NAME` for "
            "one asset, `--only NAME` for one server, or quotes around a reason of several words"
        )
    return level
