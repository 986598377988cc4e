"""`killswitch serve`."""

import asyncio
import signal

from killswitch.cli.invocation import Invocation
from killswitch.cli.options import last_good_option, subcommand
from killswitch.serve.service import Service


@subcommand(
    json=False,
    examples="""
    killswitch serve
    killswitch serve -i prod.yaml
    """,
)
@last_good_option
def serve(run: Invocation, last_good: bool) -> None:
    """Stay armed, and enforce halts.

    Keeps a connection to every server, so that `halt` is at its fastest. While a halt is active, it
    stops what comes back. It renews leases, takes alerts and serves the page. Ctrl-C or SIGTERM ends
    it and disarms its leases.
    """
    inventory = run.load(last_good=last_good)

    async def work(stop: asyncio.Event) -> None:

        reload = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload.set)
        await Service(inventory, run.screen.say).run(stop, reload)

    run.drive(work)
