"""Where the command begins: it sets a plainly written `halt` going, and then runs the command line.

Imports are most of a halt's start. So before any of them, this hands the halt to `serve`, or starts
its logins if there is none. Anything unusual waits for click, which reads every command line afterwards.
"""

import gc
import os
import sys

from killswitch.paths import PLACES, VARIABLE
from killswitch.serve.client import Handover

_VALUED = {
    "-i": "-i",
    "--inventory": "-i",
    "--reason": "--reason",
    "--only": "--only",
    "--confirm": "--confirm",
}
_FLAGS = ("--json", "--wait", "--now")
_UNGUARDED = {False: ("trading", "2"), True: ("asset", "1")}
"""The words of the levels that may connect before they have passed a guard, without assets and with them."""
_LONGEST_INVENTORY = 10 * 2**20


def main(arguments: list[str] | None = None) -> int:
    """Run one command line, and return its exit code."""
    _occupy_standard_descriptors()
    gc.set_threshold(20_000)  # Start-up makes many objects and no garbage.
    if arguments is None:
        arguments = sys.argv[1:]
    handover = Handover()
    try:
        return _start(arguments, handover)
    except KeyboardInterrupt:  # During the imports, or while a stalled reader holds up the last lines.
        return 1
    finally:
        handover.close()


def plain_halt(arguments: list[str]) -> tuple[str, dict[str, object]] | None:
    """The inventory's path and the halt's keywords, or None if click might read the line otherwise."""
    words, options = _parse(arguments)
    if len(words) < 2 or words[0].lower() != "halt" or not (path := _inventory(options.get("-i", [""])[0])):
        return None
    return os.path.abspath(path), {
        "level": words[1],
        "assets": words[2:],
        "only": options.get("--only", []),
        "reason": options.get("--reason", [""])[0].encode(errors="surrogateescape").decode(errors="replace"),
        "pin": os.environ.get("KILLSWITCH_PIN") or None,
        "confirmation": options.get("--confirm", [None])[0],
        "wait": "--wait" in options,
        "now": "--now" in options,
    }


def _start(arguments: list[str], handover: Handover) -> int:
    if not (halt := plain_halt(arguments)) or (data := _read(halt[0])) is None:
        return _dispatch(arguments, handover)
    path, keywords = halt
    if handover.offer(path, keywords, data=data, may_prompt=True):
        return 1 if handover.interrupted and not handover.taken else _dispatch(arguments, handover)
    if keywords["only"] or keywords["level"] not in _UNGUARDED[bool(keywords["assets"])]:
        return _dispatch(arguments, handover)
    from killswitch import headstart  # It would delay an armed halt's signals.

    with headstart.logins(path, data):
        return _dispatch(arguments, handover)


def _dispatch(arguments: list[str], handover: Handover) -> int:
    from killswitch.cli.app import dispatch  # Only now, when the signals or the logins are under way.

    return dispatch(arguments, handover)


def _occupy_standard_descriptors() -> None:
    """After `>&-`, the next socket or database to open would be given the report."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(min(os.fstat(file.fileno()).st_size, _LONGEST_INVENTORY) + 1)
    except OSError:
        return None


def _parse(arguments: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The words and the options, or nothing if click might read them otherwise."""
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


def _inventory(chosen: str) -> str | None:
    """The file that `inventory.find` would choose."""
    asked = chosen or os.environ.get(VARIABLE)
    for path in map(os.path.expanduser, [asked] if asked else PLACES):
        if os.path.lexists(path):
            return path if os.path.isfile(path) else None
    return None
