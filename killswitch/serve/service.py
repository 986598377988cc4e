"""A running `serve`: what it holds, how it reloads, and how it ends."""

import asyncio
import contextlib
import gc
import importlib
import os
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from killswitch import notify
from killswitch.inventory import Inventory
from killswitch.model import HaltResult
from killswitch.report.result import verdict
from killswitch.serve import web
from killswitch.serve.doorstep import Doorstep
from killswitch.serve.fleet import KeptFleet
from killswitch.serve.handover import Visitor
from killswitch.serve.post import Post
from killswitch.serve.reloading import Watch
from killswitch.switch import KillSwitch
from killswitch.threads import in_thread

T = TypeVar("T")

_TICK = 1.0
_NOTICE_PATIENCE = 120.0
_LAST_HALTS = 20.0
_LATE_IMPORTS = ("difflib", "actions.fence", "actions.hooks", "actions.registries", "notify.messages")


class Service:
    """The Host of the web side, and of the private socket."""

    def __init__(self, inventory: Inventory, say: Callable[[str], None]) -> None:
        self.say = say
        self.activity = web.Activity()
        self._tasks: dict[asyncio.Task[Any], bool] = {}
        self._doorstep = Doorstep(str(inventory.path), lambda: Visitor(self))
        self._door_trouble = ""
        self._logging = asyncio.Lock()
        self._log_troubles: list[str] = []
        self._web = contextlib.AsyncExitStack()
        self._post = Post(self, inventory)

    @property
    def switch(self) -> KillSwitch:
        """The switch of the current inventory."""
        return self._post.switch

    @property
    def fleet(self) -> KeptFleet:
        """Its connections."""
        return self._post.fleet

    def armed(self) -> tuple[int, int]:
        """The servers that are armed, and all that should be."""
        armed = len(self.fleet.armed)
        return armed, armed + len(self.fleet.unarmed)

    async def run(self, stop: asyncio.Event, reload: asyncio.Event) -> None:
        """Serve until `stop` is set. Raises SetupError, before any server is touched, if it must not."""
        web.check(self.switch.inventory)
        try:
            await self._open_the_door()
            await self._listen()
            await self._warm()
            self._post.start()
            watching = self.spawn(self._watch(reload))
            await stop.wait()
            watching.cancel()
            await self._wind_down()
        finally:
            self._doorstep.close()
            for task in self._tasks:
                task.cancel()
            await self._web.aclose()
            await self._post.close()

    def spawn(self, work: Coroutine[Any, Any, T], *, awaited: bool = False) -> "asyncio.Task[T]":
        """Run `work` in the background. A shutdown gives `awaited` work time to end."""
        task = asyncio.create_task(work)
        self._tasks[task] = awaited
        task.add_done_callback(self._ended)
        return task

    def log(self, event: str, text: str, **fields: object) -> None:
        """Print a line, and put it in the audit log."""
        self.say(text)
        self.activity.touch()
        journal = self._post.logbook

        async def write() -> None:
            async with self._logging:
                await in_thread(lambda: journal.audit(event, detail=text, **fields))
            troubles, told = journal.take_warnings(), self._log_troubles
            self._log_troubles = troubles
            for warning in (warning for warning in troubles if warning not in told):
                self.say(f"warning: {warning}")

        self.spawn(write(), awaited=True)

    def make_way(self) -> None:
        """A halt is about to go out: put off the routine work."""
        self._post.enforcer.give_way()

    async def announce(self, inventory: Inventory, result: HaltResult) -> list[str]:
        """Tell people in the background, so that no result waits for a notifier."""

        async def tell() -> None:
            for warning in await notify.send(inventory, result, patience=_NOTICE_PATIENCE):
                self.log("notice_failed", warning, halt_id=result.halt_id)

        self.say(f"{verdict(result).text} (by {result.actor}, {result.halt_id})")
        self.spawn(tell(), awaited=True)
        return []

    def settle_memory(self) -> None:
        """Take what has been loaded out of the collector's sight, so that it never pauses a halt for long."""
        gc.unfreeze()
        gc.collect()
        gc.freeze()

    async def _warm(self) -> None:
        """Load now what a halt would load on its way. The first audit entry loads the logger."""
        for name in _LATE_IMPORTS:
            importlib.import_module(f"killswitch.{name}" if "." in name else name)
        inventory = self.switch.inventory
        if inventory.notify:
            importlib.import_module("killswitch.notify.delivery")
        detail = f"pid {os.getpid()}, {inventory.path}"
        await in_thread(lambda: self._post.logbook.audit("serve_started", detail=detail))

    async def _open_the_door(self) -> None:
        trouble = ""
        try:
            await self._doorstep.open()
        except OSError as error:
            trouble = f"cannot make its socket in {error.filename or 'the state folder'} ({error.strerror})"
        if trouble and trouble != self._door_trouble:
            self.say(f"warning: {trouble}, so halts run cold; repair it, or set KILLSWITCH_STATE_DIR")
        self._door_trouble = trouble

    async def _listen(self) -> None:
        await self._web.aclose()
        if url := await self._web.enter_async_context(web.serving(self)):
            self.say(f"listening on {url}")

    async def _watch(self, reload: asyncio.Event) -> None:
        watch = Watch(self.switch.inventory)
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TICK):
                    await reload.wait()
            forced = reload.is_set()
            reload.clear()
            with contextlib.suppress(web.SetupError):  # Our socket was removed, and another has the place.
                await self._open_the_door()
            try:
                if inventory := await watch.look(self.switch.inventory, forced=forced):
                    await self._reload(inventory)
            except Exception as error:
                self.log("reload_failed", f"kept the inventory as it was: {' '.join(str(error).split())}")

    async def _reload(self, inventory: Inventory) -> None:
        old = self._post
        self._post = Post(self, inventory, old)
        self.spawn(old.give_way(self._post), awaited=True)
        self._post.start()
        self.log("reloaded", f"reloaded {inventory.path}")
        if web.needs_rebind(old.switch.inventory, inventory):
            try:
                await self._listen()
            except web.SetupError as error:
                self.log("reload_failed", f"not listening: {error}")

    async def _wind_down(self) -> None:
        """Leases go first: a service manager may lose patience with the rest."""
        self._doorstep.close()
        await self._post.stand_down()
        await self._web.aclose()
        self.log("serve_stopped", "stopped")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_HALTS):
                while awaited := [task for task, wanted in self._tasks.items() if wanted]:
                    await asyncio.wait(awaited)

    def _ended(self, task: "asyncio.Task[Any]") -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()):
            # Its text stays out: it may quote a PIN.
            where = getattr(task.get_coro(), "__qualname__", "serve")
            self.say(f"warning: unexpected {type(error).__name__} in {where}")
