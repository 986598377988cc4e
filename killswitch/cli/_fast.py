"""Hands a plainly written `halt` to `serve`, or starts its logins, before anything else is imported.

Whatever is unusual is left to the ordinary path, which explains it or hands over in its turn.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would load enum.
import os

from killswitch.identity import login, new_id
from killswitch.paths import PLACES, VARIABLE
from killswitch.serve import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Order = dict[str, Any]
    """Keywords for `KillSwitch.halt_async`."""

_VALUED = {
    "-i": "-i",
    "--inventory": "-i",
    "--reason": "--reason",
    "--only": "--only",
    "--confirm": "--confirm",
}
_FLAGS = ("--json", "--wait")
_UNGUARDED = {False: ("trading", "2"), True: ("asset", "1")}
"""The levels' words, without assets and with them."""
_LONGEST_INVENTORY = 10 * 2**20

unanswered: list[str] = []
"""The id of a halt that `serve` was sent and did not see through. The ordinary path takes it over."""


def halt(arguments: list[str]) -> int | None:
    """The exit code, or None if the ordinary path must run this command line."""
    unanswered.clear()
    words, options = _parse(arguments)
    if len(words) < 2 or words[0].lower() != "halt":
        return None
    chosen = options.get("-i", [None])[0]
    path = _inventory(chosen)
    if not path:
        return None
    order = _order(words, options)
    if not (call := wire.Call.to(path)):
        return _run_cold(order, path, chosen, as_json="--json" in options)
    relay_signals(call)
    try:
        if _hand_over(call, path, order):
            from killswitch.cli._relay import report

            return report(call, order, path, chosen, as_json="--json" in options)
    finally:
        call.close()
    restore_signals()
    return 1 if call.interrupted else None


def offer(call: wire.Call, order: "Order", **inventory: object) -> bytes:
    """Send a halt, and return the first reply."""
    live = os.isatty(1) or os.isatty(2)
    call.heard.append(
        call.ask({"do": "halt", "order": order, "live": live, **inventory, **wire.circumstances()})
    )
    return call.heard[-1]


def relay_signals(call: wire.Call) -> None:
    """Pass Ctrl-C and SIGTERM on to `serve`, and outlive the terminal."""
    _signal.signal(_signal.SIGHUP, lambda *_: None)
    for number in (_signal.SIGINT, _signal.SIGTERM):
        _signal.signal(number, call.interrupt)


def restore_signals() -> None:
    """Let Ctrl-C and SIGTERM end the command again."""
    _signal.signal(_signal.SIGINT, _signal.default_int_handler)
    _signal.signal(_signal.SIGTERM, _signal.SIG_DFL)


def _run_cold(order: "Order", path: str, chosen: str | None, *, as_json: bool) -> int | None:
    """Only the levels that no guard can refuse: the others must not connect before they have passed it."""
    if order["level"] not in _UNGUARDED[bool(order["assets"])] or (data := _read(path)) is None:
        return None
    from killswitch import headstart

    with headstart.logins(os.path.abspath(path), b"" if order["only"] else data):
        from killswitch.cli._halting import halt_plainly

        return halt_plainly(order, chosen, as_json=as_json)


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(min(os.fstat(file.fileno()).st_size, _LONGEST_INVENTORY) + 1)
    except OSError:
        return None


def _hand_over(call: wire.Call, path: str, order: "Order") -> bool:
    if (data := _read(path)) is None:
        return False
    reply = offer(call, order, path=os.path.abspath(path), data=data, may_prompt=True)
    if reply.startswith(b"taken "):
        # The next reply comes once the signals are out. Until then, imports would compete with them.
        call.heard.append(reply := call.listen())
    if not reply:
        unanswered.append(order["halt_id"])
    return bool(reply) and not reply.startswith(b"declined ")


def _parse(arguments: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The words and the options, or nothing if the ordinary parser might read them otherwise."""
    words: list[str] = []
    options: dict[str, list[str]] = {}
    rest = iter(arguments)
    for argument in rest:
        name, equals, joined = argument.partition("=") if argument.startswith("--") else (argument, "", "")
        if not argument.startswith("-"):
            words.append(argument)
        elif argument in _FLAGS and (words or argument == "--json"):
            options[argument] = []
        elif name in _VALUED and (words or _VALUED[name] == "-i"):
            value = joined if equals else next(rest, "")
            if not value or value.startswith("-") or (name != "--only" and _VALUED[name] in options):
                return [], {}
            options.setdefault(_VALUED[name], []).append(value)
        else:
            return [], {}
    return words, options


def _inventory(chosen: str | None) -> str | None:
    """The file that `inventory.find` would choose."""
    asked = chosen or os.environ.get(VARIABLE)
    for path in map(os.path.expanduser, [asked] if asked else PLACES):
        if os.path.lexists(path):
            return path if os.path.isfile(path) else None
    return None


def _order(words: list[str], options: dict[str, list[str]]) -> "Order":
    reason = options.get("--reason", [""])[0]
    return {
        "level": words[1],
        "assets": words[2:],
        "only": options.get("--only", []),
        "reason": reason.encode("utf-8", "surrogateescape").decode("utf-8", "replace"),
        "pin": os.environ.get("KILLSWITCH_PIN") or None,
        "confirmation": options.get("--confirm", [None])[0],
        "wait": "--wait" in options,
        "halt_id": new_id(),
        "actor": login(),
    }
