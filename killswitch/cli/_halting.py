"""What `killswitch halt` does, once its command line is understood. Free of click."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from killswitch.cli._failures import contained
from killswitch.cli._invocation import Invocation
from killswitch.cli._relay import carry_out
from killswitch.cli._signals import outlive_the_terminal
from killswitch.model import Level
from killswitch.report.lines import Line, halt_words
from killswitch.text import printable

if TYPE_CHECKING:
    from killswitch.cli._fast import Order
    from killswitch.switch import KillSwitch


def halt_plainly(order: "Order", chosen: str | None, *, as_json: bool) -> int:
    """The whole command, for an order that the fast path has read."""
    run = Invocation(as_json=as_json)
    run.inventory_path = chosen
    given = {key: order[key] for key in ("assets", "only", "reason", "wait")}
    level, confirm = Level.parse(order["level"]), order["confirmation"]
    return contained(run, lambda: run_halt(run, level, confirm=confirm, **given))


def run_halt(
    run: Invocation,
    level: Level,
    *,
    assets: Sequence[str],
    only: Sequence[str],
    reason: str,
    wait: bool,
    confirm: str | None,
    dry_run: bool = False,
    last_good: bool = False,
) -> int:
    """Load the inventory, ask for what is due, halt and report."""
    outlive_the_terminal()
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
    from killswitch.report.result import preview_lines

    roles = {name: daemon.role for name, daemon in switch.inventory.daemons.items()}
    yield from preview_lines(level, switch.plan(level, only=only), roles)


def _what_was_missing(
    switch: "KillSwitch", level: Level, pin: str | None, phrase: str | None
) -> Iterator[Line]:
    if switch.inventory.pin_hash is not None:
        if pin is None and switch.needs_pin(level):
            yield Line("With no terminal, the PIN comes from KILLSWITCH_PIN.")
        if phrase is None and level is Level.ALL:
            yield Line("With no terminal, the phrase comes from --confirm PHRASE.")
    yield Line("`halt trading` needs no PIN.")
