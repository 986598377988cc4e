"""Turns whatever goes wrong in a command into a message and an exit code."""

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from killswitch.cli._invocation import Invocation, Refused
from killswitch.cli._signals import Interrupted
from killswitch.model import UsageError
from killswitch.report.lines import Line, Tone


def contained(run: Invocation, command: Callable[[], int]) -> int:
    """Run a command to its last line of output. Nothing escapes as a traceback."""
    as_json = run.json
    try:
        with _without_tracebacks(run):
            code = command()
    except Exception as error:
        run.json |= as_json
        code = explain(run, error)
    run.outbox.flush()
    return code


@contextlib.contextmanager
def _without_tracebacks(run: Invocation) -> Iterator[None]:
    """An error on another thread, or in a finaliser, passes by every `except`."""

    def warn(failure: Any) -> None:
        run.stderr.say(f"Warning: unexpected {failure.exc_type.__name__}: {failure.exc_value}", Tone.WARN)

    usual = threading.excepthook, sys.unraisablehook, warnings.showwarning
    if not os.environ.get("KILLSWITCH_DEBUG"):
        threading.excepthook = sys.unraisablehook = warn
        warnings.showwarning = lambda *_, **__: None  # Libraries' deprecations are not for an operator.
    try:
        yield
    finally:
        threading.excepthook, sys.unraisablehook, warnings.showwarning = usual


def explain(run: Invocation, error: Exception) -> int:
    """Say what went wrong, and return the exit code."""
    code, message, advice = _classify(run, error)
    first, *rest = message.split("\n")
    label = "REFUSED" if code == 3 else "Error"
    run.stderr.show([Line(f"{label}: {first}", Tone.BAD), *map(Line, rest), *advice])
    if run.json:
        document = {"success": False, "error": message, "refused": code == 3, "exit_code": code}
        if problems := getattr(error, "problems", ()):
            document["problems"] = list(map(asdict, problems))
        run.emit(document)
    return code


def _classify(run: Invocation, error: Exception) -> tuple[int, str, list[Line]]:
    """The exit code, what happened, and what to do now."""
    import click

    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        return 2, "a command is missing", [Line(row) for row in ["", *error.format_message().split("\n")]]
    if isinstance(error, click.UsageError):
        path = error.ctx.command_path if error.ctx else "killswitch"
        return 2, error.format_message(), [Line(f"Help: {path} --help", whole=True)]
    if isinstance(error, click.ClickException):
        return error.exit_code, error.format_message(), []
    if isinstance(error, Refused):
        return 3, str(error), [Line("Nothing was done.")]
    if isinstance(error, click.Abort | Interrupted):
        return 1, "interrupted", []
    if isinstance(error, UsageError) or _is_inventory_error(error):
        return 2, str(error), [Line(note, Tone.STRONG, True) for note in getattr(error, "__notes__", ())]
    return 1, _unexpected(error), [Line(f"Check: {run.commands.spell('status')}", whole=True)]


def _is_inventory_error(error: Exception) -> bool:
    return isinstance(error, getattr(sys.modules.get("killswitch.inventory"), "InventoryError", ()))


def _unexpected(error: Exception) -> str:
    import traceback

    if os.environ.get("KILLSWITCH_DEBUG"):
        return "".join(traceback.format_exception(error)).rstrip()
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{os.path.basename(place.filename)}:{place.lineno}"
    return f"unexpected {type(error).__name__} at {where}: {error}\nKILLSWITCH_DEBUG=1 shows more."
