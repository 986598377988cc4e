"""`killswitch halt`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

from killswitch.cli import _complete
from killswitch.cli._command import last_good_option, only_option, reason_option, subcommand
from killswitch.cli._invocation import Invocation
from killswitch.cli._relay import carry_out
from killswitch.cli._signals import outlive_the_terminal
from killswitch.model import Level, UsageError
from killswitch.report.commands import halt_words
from killswitch.report.lines import Line
from killswitch.text import printable

if TYPE_CHECKING:
    from killswitch.switch import KillSwitch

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
    outlive_the_terminal()
    level = _level(word, assets)
    words = halt_words(level, assets, only)
    flags = [
        *(["--reason", reason] if reason else []),
        *(["--confirm", confirm] if confirm else []),
        *(["--dry-run"] if dry_run else []),
        *(["--wait"] if wait else []),
    ]
    switch = run.switch(last_good=last_good, fallback=(words, flags))
    pin, phrase = (None, None) if dry_run else _credentials(run, switch, level, only, confirm)
    order = {"level": int(level), "assets": assets, "only": only, "reason": reason, "wait": wait}
    result = carry_out(run, switch, {**order, "pin": pin, "confirmation": phrase}, dry_run=dry_run)
    if result.refused:
        run.screen.show(_what_was_missing(switch, level, pin, phrase))
    return run.finish(result, words)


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


def _credentials(
    run: Invocation, switch: "KillSwitch", level: Level, only: Sequence[str], phrase: str | None
) -> tuple[str | None, str | None]:
    """The PIN and the phrase, asking for whichever is due and was not given."""
    inventory = switch.inventory
    if level < Level.AGENTS or inventory.pin_hash is None:  # With no hash, no answer could be right.
        return None, phrase
    about = _stakes(switch, level, only)  # Used up by the first prompt, and never computed without one.
    pin = run.pin(about) if switch.needs_pin(level) else None
    if level is Level.ALL and phrase is None:
        phrase = run.ask(f"Type {printable(inventory.confirmation)}: ", about=about)
    return pin, phrase


def _stakes(switch: "KillSwitch", level: Level, only: Sequence[str]) -> Iterator[Line]:
    from killswitch.report.stakes import stakes

    roles = {name: daemon.role for name, daemon in switch.inventory.daemons.items()}
    yield from stakes(level, switch.plan(level, only=only), roles)


def _what_was_missing(
    switch: "KillSwitch", level: Level, pin: str | None, phrase: str | None
) -> Iterator[Line]:
    if switch.inventory.pin_hash is not None:
        if pin is None and switch.needs_pin(level):
            yield Line("With no terminal, the PIN comes from KILLSWITCH_PIN.")
        if phrase is None and level is Level.ALL:
            yield Line("With no terminal, the phrase comes from --confirm PHRASE.")
    yield Line("`halt trading` needs no PIN.")
