"""Finds the subcommand, and runs it."""

import os
import shutil
from collections.abc import Iterable
from importlib import import_module

import click

from killswitch.cli._command import epilog, shared_options
from killswitch.cli._failures import contained
from killswitch.cli._invocation import Invocation

_FIRST = ("halt", "status", "resume")
_EXAMPLES = """
    killswitch halt trading
    killswitch halt asset BTC-USD
    killswitch status
    killswitch resume
    killswitch demo
"""


class _Help(click.HelpFormatter):
    """Fits a phone. click's own assumes 50 columns or more."""

    def __init__(self, width: int | None = None, max_width: int | None = None) -> None:
        super().__init__(width=width or max(min(shutil.get_terminal_size().columns, 80), 30))

    def write_dl(self, rows: Iterable[tuple[str, str]], col_max: int = 30, col_spacing: int = 2) -> None:
        super().write_dl(list(rows), col_max if self.width >= 60 else 6, col_spacing)


click.Context.formatter_class = _Help


class _Subcommands(click.Group):
    """Imports only the command that was asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        files = os.listdir(os.path.dirname(__file__))
        names = sorted(file[:-3] for file in files if file.endswith(".py") and file[0].isalpha())
        return sorted(names, key=lambda name: _FIRST.index(name) if name in _FIRST else len(_FIRST))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name.lower()  # A phone's keyboard capitalises.
        if name not in self.list_commands(ctx):
            return None
        command: click.Command = getattr(import_module(f"killswitch.cli.{name}"), name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not ctx.resilient_parsing and self.get_command(ctx, args[0]) is None:
            ctx.fail(f"{args[0]!r} is not a command; {self._suggestion(ctx, args[0])}")
        return super().resolve_command(ctx, args)

    def _suggestion(self, ctx: click.Context, typed: str) -> str:
        from difflib import get_close_matches

        names = self.list_commands(ctx)
        near = ["halt"] if typed.lower() in ("stop", "kill", "freeze") else get_close_matches(typed, names, 1)
        return f"did you mean {near[0]}?" if near else f"use {', '.join(names)}"


@click.group(
    "killswitch",
    cls=_Subcommands,
    params=shared_options(),
    epilog=epilog(_EXAMPLES),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="killswitch-orchestrator", message="killswitch %(version)s")
def _root() -> None:
    """Stop runaway trading bots and AI agents on every server, and learn what could not be stopped.

    \b
    Exit codes:
      0  all verified
      1  a step failed or is unknown
      2  bad usage or inventory
      3  refused by a guard
    """


def dispatch(arguments: list[str]) -> int:
    """Run the command line."""
    run = Invocation(as_json="--json" in arguments)
    return contained(
        run, lambda: int(_root.main(arguments, "killswitch", standalone_mode=False, obj=run) or 0)
    )
