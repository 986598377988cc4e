"""Follows a fleet that changes: asks the sources again, and gives each new node the active halts."""

import asyncio
from collections.abc import Callable
from typing import Any

from killswitch import sources
from killswitch.inventory import Inventory
from killswitch.inventory.sections.sources import NODES
from killswitch.model import Kind
from killswitch.plan import ServerPlan
from killswitch.remote.state import encode_record
from killswitch.report.lines import names
from killswitch.serve.connections import KeptFleet
from killswitch.serve.enforce import Log
from killswitch.sources.asking import keep, node_entries
from killswitch.switch.active_halts import survey_fleet
from killswitch.switch.context import Context
from killswitch.switch.halt import EncodedHalt, stop_server
from killswitch.switch.steps import StepTable
from killswitch.threads import in_thread
from killswitch.transport import Unreachable

TICK = 0.25
_ROLL_CALL = 10.0
_WITNESSES = 5


class Follower:
    """`current` gives what `serve` holds now, and `take` has it go on with the lists last stored."""

    def __init__(
        self, current: Callable[[], tuple[Context, KeptFleet]], take: Callable[[Inventory], None], log: Log
    ) -> None:
        self._current, self._take, self._log = current, take, log
        self._hellos: dict[str, dict[str, Any]] = {}
        self._byes: set[str] = set()
        self._faults: dict[str, str] = {}
        self._listening: KeptFleet | None = None

    async def run(self) -> None:
        """Until cancelled. Each source is asked apart, so one that hangs delays no other."""
        at_work: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                inventory = self._current()[0].inventory
                for name in [*inventory.source_names, *[""] * bool(inventory.nats)]:
                    if name not in at_work or at_work[name].done():
                        at_work[name] = group.create_task(self._turn(name))
                await asyncio.sleep(TICK if inventory.source_names else 4 * TICK)

    async def _turn(self, name: str) -> None:
        """Ask one source and rest, or with no name, see to the nodes."""
        context, fleet = self._current()
        source = context.inventory.sources.get(name)
        try:
            await (
                self._ask(context.inventory, name, fleet) if name else self._greet(context.inventory, fleet)
            )
        except Exception as error:
            self._tell(name or NODES, str(error) if isinstance(error, Unreachable) else repr(error))
        await asyncio.sleep(source.interval if source else _ROLL_CALL if name else 0)

    async def _ask(self, inventory: Inventory, name: str, fleet: KeptFleet) -> None:
        self._tell(name, (await sources.ask(inventory, name, fleet))[0].detail)
        self._update()

    def _tell(self, name: str, fault: str) -> None:
        if fault != self._faults.get(name, ""):
            self._faults[name] = fault
            self._log(
                "source_failed" if fault else "source_answers",
                f"source {name}: {fault or 'it answers again'}",
            )

    def _update(self) -> None:
        inventory = self._current()[0].inventory
        if (now := sources.remembered(inventory)).servers != inventory.servers:
            self._take(now)
            added = names(now.servers.keys() - inventory.servers.keys(), limit=8)
            self._log(
                "servers_changed", f"new servers: {added}" if added else "the list of servers has changed"
            )

    def _hear(self, word: str, name: str, said: dict[str, Any]) -> None:
        if word == "hello":
            self._byes.discard(name)
            self._hellos[name] = said
        else:
            self._hellos.pop(name, None)
            self._byes.add(name)

    async def _greet(self, inventory: Inventory, fleet: KeptFleet) -> None:
        if fleet is not self._listening:
            await fleet.nodes.listen(self._hear)
            self._listening = fleet
        hellos, byes, self._hellos, self._byes = self._hellos, self._byes, {}, set()
        if not (hellos or byes):
            return
        strangers = {
            name: said.get("groups") for name, said in hellos.items() if name not in inventory.servers
        }
        listed, _ = await node_entries(inventory, strangers)
        await in_thread(
            lambda: [keep(inventory, NODES, listed, ""), *(sources.forget_node(inventory, n) for n in byes)]
        )
        self._update()
        await self._catch_up(hellos)

    async def _catch_up(self, hellos: dict[str, dict[str, Any]]) -> None:
        """A node that is not told that it is ready says hello again."""
        context, fleet = self._current()
        await asyncio.gather(*(link.tried.wait() for link in fleet.links.values()))
        known = [name for name in hellos if name in context.inventory.servers]
        # Those that have just come know least.
        witnesses = [name for name in fleet.armed if name not in hellos][:_WITNESSES]
        view, table = (await survey_fleet(context, [*witnesses, *known])).view, StepTable()
        for halt in (view.confined(halt) for halt in view.active if halt.inventory):
            encoded, plans = EncodedHalt(halt, encode_record(halt)), context.layout.servers(halt)
            await asyncio.gather(
                *(self._apply(context, encoded, one, table) for one in plans if one.server.name in hellos)
            )
        failed = {step.server for step in table.steps if step.kind is Kind.RECORD and not step.ok}
        for name in (name for name in known if name not in failed):
            await fleet.nodes.tell_ready(name, str(hellos[name].get("greeting")))

    async def _apply(
        self, context: Context, encoded: EncodedHalt, plan: ServerPlan, failures: StepTable
    ) -> None:
        table = StepTable()
        if not (await stop_server(context, encoded, plan, table)).released:
            for step in (step for step in table.steps if not step.ok):
                failures.put(step)
            text = f"{plan.server.name} has connected, and has been sent the {encoded.halt.level.title}"
            fields = {
                "halt_id": encoded.halt.id,
                "server": plan.server.name,
                "steps": [s.to_dict() for s in table.steps],
            }
            self._log("server_halted", text, success=all(step.ok for step in table.steps), **fields)
