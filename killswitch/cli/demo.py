"""`killswitch demo`."""

import contextlib
import json
import shlex
import signal
from collections.abc import Iterable, Iterator

import click

from killswitch.cli.invocation import Invocation
from killswitch.cli.options import subcommand
from killswitch.cli.terminal import STDERR, STDOUT
from killswitch.demo.tour import DemoError, Tour, running
from killswitch.demo.world import KEPT_HOURS, PIN, World
from killswitch.report.lines import Line, Tone

_TO_TRY = (
    "status",
    "halt asset BTC-USD",
    "halt trading",
    "halt all",
    "resume --restore-tokens",
    "log --fleet",
)


@subcommand(
    examples="""
    killswitch demo
    killswitch demo --keep
    """
)
@click.option("--keep", is_flag=True, help="Leave the fleet and its page up, and print commands to try.")
def demo(run: Invocation, keep: bool) -> int:
    """Try it on a built-in fleet.

    Starts three SSH servers on loopback with real processes, takes them through the four levels,
    resumes and cleans up. It needs no root and no configuration, and touches nothing of yours.
    """

    def show(lines: Iterable[Line]) -> None:
        run.screen.show(lines)
        run.outbox.flush()  # The commands that it runs print to the same place.

    try:
        with _stopping_once(), running() as fleet:
            tour = Tour(fleet, show, STDERR if run.json else STDOUT)
            tour.run()
            if keep:
                fleet.keep()
    except DemoError as error:
        raise click.ClickException(f"the demo failed: {error}") from None
    page = json.loads(fleet.world.page.read_text()) if keep else None
    folder = str(fleet.world.folder) if keep else None
    document = {"success": True, "checked": tour.seen, "folder": folder, "page": page}
    ending = _invitation(fleet.world, page) if page else [Line("The fleet and its folder are gone.")]
    run.report(document, [Line(), Line("DEMO COMPLETE", Tone.GOOD), *ending])
    return 0


@contextlib.contextmanager
def _stopping_once() -> Iterator[None]:
    """SIGTERM and a hang-up act as Ctrl-C does, and a second one does not cut the clean-up short."""
    heard = []

    def stop(number: int, _: object) -> None:
        heard.append(number)
        if len(heard) == 1:
            raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.signal(number, stop))
        yield


def _invitation(world: World, page: dict[str, str]) -> list[Line]:

    launcher = shlex.quote(str(world.launcher))
    return [
        Line(f"The fleet stays up for {KEPT_HOURS} hours. Its PIN is {PIN}. Try:"),
        *(Line(f"  {launcher} {command}", whole=True) for command in _TO_TRY),
        Line(f"The page: {page['url']}", whole=True),
        Line(f"Its token: {page['token']}", whole=True),
        Line(f"Inventory: {world.inventory}", whole=True),
        # `rm -rf` of the folder would race with the fleet, which is still writing there.
        Line(f"To end it: rm {shlex.quote(str(world.page))}", Tone.STRONG, whole=True),
    ]
