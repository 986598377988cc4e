"""Cancel the open orders on trading venues. Importing this loads nothing of ccxt."""

import asyncio
import contextlib
import dataclasses
import importlib.util
import time
from typing import Any

from killswitch.actions.venues.account import Account
from killswitch.actions.venues.worker import Worker, WorkerEnded, WorkerLost
from killswitch.inventory import Inventory, MissingSecret, Secret
from killswitch.inventory.sections.venues import Venue
from killswitch.model import Halt, Kind, Level, Status, Step
from killswitch.text import printable

__all__ = ["Venues", "problems"]

_NO_CCXT = "ccxt is not installed; install killswitch-orchestrator[venues]"


class Venues:
    """An inventory's venues. ccxt runs in a worker process, from the first need until `close`."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._accounts: dict[str, Account | str] = {}
        self._worker: Worker | None = None

    def read_credentials(self) -> None:
        """Read every venue's keys now. One that is missing fails that venue's step, later."""
        self._accounts = {
            name: _account(one, self._inventory) for name, one in self._inventory.venues.items()
        }

    async def warm(self) -> list[str]:
        """Load ccxt and fresh markets, so that a halt can cancel at once. Returns what went wrong."""
        self.read_credentials()
        steps = await asyncio.gather(
            *(self._ask(one, {"do": "warm"}) for one in self._inventory.venues.values())
        )
        return [f"venue {step.name}: {step.detail}" for step in steps if not step.ok]

    async def cancel(
        self, venue: Venue, halt: Halt, signalled: asyncio.Event, traders: "asyncio.Future[list[str]]"
    ) -> Step:
        """Cancel now, again once `traders` names those not verified down, and read the books back."""
        began = time.monotonic()
        self._need_credentials()
        if not (self._worker and self._worker.usable):
            await signalled.wait()  # Loading ccxt would compete with the signals for the processor.
        accounts = (one for name, one in self._accounts.items() if name != venue.name)
        request = {
            "do": "cancel",
            "assets": halt.assets if halt.level is Level.ASSET else (),
            "peers": [dataclasses.asdict(one) for one in accounts if isinstance(one, Account)],
        }
        step = await self._ask(venue, request, traders)
        return dataclasses.replace(step, elapsed=time.monotonic() - began)

    async def rehearse(self, venue: Venue) -> Step:
        """Sign in and list what a trading halt would cancel. It changes nothing."""
        began = time.monotonic()
        self._need_credentials()
        step = await self._ask(venue, {"do": "rehearse"})
        return dataclasses.replace(step, elapsed=time.monotonic() - began)

    async def close(self) -> None:
        """End the worker. A later call starts another."""
        worker, self._worker = self._worker, None
        if worker:
            await worker.close()

    def _need_credentials(self) -> None:
        if not self._accounts:
            self.read_credentials()

    async def _ask(
        self, venue: Venue, request: dict[str, Any], traders: "asyncio.Future[list[str]] | None" = None
    ) -> Step:
        account = self._accounts[venue.name]
        if isinstance(account, str):
            return Step(Kind.VENUE, venue.name, None, Status.FAILED, detail=account)
        request = {**request, "account": dataclasses.asdict(account)}
        try:
            with contextlib.suppress(WorkerEnded):  # Every request is safe to make twice.
                return await self._live_worker().ask(request, traders)
            return await self._live_worker().ask(request, traders)
        except (WorkerLost, OSError) as error:
            cause = error if isinstance(error, WorkerLost) else f"could not start: {error}"
            detail = account.scrub(f"assume orders are open: the process that runs ccxt {cause}")
            return Step(Kind.VENUE, venue.name, None, Status.UNKNOWN, detail=detail)

    def _live_worker(self) -> Worker:
        if self._worker and self._worker.usable:
            return self._worker
        if self._worker:
            self._worker.end()
        self._worker = Worker(self._inventory.child_environment())
        return self._worker


def problems(inventory: Inventory) -> list[str]:
    """What would fail a venue's step, as far as `check` can tell without a connection."""
    found = {name: _problem(_account(venue, inventory)) for name, venue in inventory.venues.items()}
    return [f"venue {name}: {problem}" for name, problem in found.items() if problem]


def _problem(account: Account | str) -> str:
    if isinstance(account, str):
        return account
    try:
        from killswitch.actions.venues.dialects import connect

        connect(account)
    except Exception as error:
        return account.scrub(str(error))
    return ""


def _account(venue: Venue, inventory: Inventory) -> Account | str:
    """The venue with its keys read, or what is missing."""
    lacks = [] if importlib.util.find_spec("ccxt") else [_NO_CCXT]
    keys = {"apiKey": venue.api_key, "secret": venue.secret, "password": venue.password}
    secrets = {key: secret for key, secret in keys.items() if secret}
    try:  # All at once, so that one message names every missing variable.
        Secret("".join(f"${{{name}}}" for secret in secrets.values() for name in secret.names)).reveal()
    except MissingSecret as error:
        lacks.append(str(error))
    if lacks:
        return printable("; ".join(lacks))
    return Account(
        name=venue.name,
        ccxt=venue.ccxt,
        keep_protective=venue.orders == "keep-protective",
        timeout=venue.timeout or inventory.timing.deadline,
        settle=inventory.timing.settle,
        credentials={key: secret.reveal().strip() for key, secret in secrets.items()},
        sandbox=venue.sandbox,
        symbols=list(venue.symbols),
        options=venue.options,
        url=venue.url,
    )
