"""The decorator that makes a function a subcommand, and the options that several share."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import click

from killswitch.cli import _complete
from killswitch.cli._invocation import Invocation

Handler = Callable[..., int | None]


def subcommand(
    name: str | None = None, *, examples: str = "", json: bool = True, parent: click.Group | None = None
) -> Callable[[Handler], click.Command]:
    """Make `handler(run: Invocation, **options) -> exit code` a command with `-i` and `--json`."""

    def decorate(handler: Handler) -> click.Command:
        @functools.wraps(handler)
        def call(**options: Any) -> int:
            return handler(click.get_current_context().obj, **options) or 0

        command = (parent or click).command(name, epilog=epilog(examples))(call)
        command.params += shared_options(json=json)
        return command

    return decorate


def epilog(examples: str) -> str | None:
    """Examples for the end of a help page, which click must not re-wrap."""
    return f"\b\nExamples:\n{_indented(examples)}" if examples else None


def _indented(text: str) -> str:
    return "\n".join(f"  {line}" for line in inspect.cleandoc(text).splitlines())


def shared_options(*, json: bool = True) -> list[click.Parameter]:
    """`-i` and `--json`, which may stand before or after a command's name."""
    inventory = click.Option(
        ["-i", "--inventory"],
        type=click.Path(readable=False),
        metavar="PATH",
        multiple=True,
        expose_value=False,
        is_eager=True,
        callback=_take_inventory,
        help="The inventory file.",
    )
    as_json = click.Option(
        ["--json"], is_flag=True, expose_value=False, callback=_take_json, help="Print only JSON on stdout."
    )
    return [inventory, as_json] if json else [inventory]


def _take_inventory(context: click.Context, _: click.Parameter, paths: tuple[str, ...]) -> None:
    for path in paths:
        context.ensure_object(Invocation).choose_inventory(path)


def _take_json(context: click.Context, _: click.Parameter, given: bool) -> None:
    if not context.resilient_parsing:
        context.meta["json"] = context.obj.json = given or context.meta.get("json", False)


def _readable(_: click.Context, __: click.Parameter, text: str) -> str:
    """Bytes that the locale could not decode would otherwise fail in whatever stores the text."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


only_option = click.option(
    "--only",
    multiple=True,
    metavar="NAME",
    shell_complete=_complete.only_names,
    help="Just this server, group, registry or venue. Repeatable.",
)
reason_option = click.option(
    "--reason", default="", metavar="TEXT", callback=_readable, help="Why, for the log and the notices."
)
last_good_option = click.option(
    "--last-good", is_flag=True, help="Use the last valid copy of a broken inventory."
)
