"""Follows a halt that `serve` runs, and takes it over if `serve` does not see it through. Free of click."""

import json
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from killswitch.cli import _fast
from killswitch.cli._invocation import Invocation
from killswitch.cli._progress import Progress
from killswitch.cli._signals import _let_the_report_out
from killswitch.identity import login, new_id
from killswitch.model import Halt, HaltResult, Level, Status, Step
from killswitch.paths import PLACES, VARIABLE
from killswitch.report.lines import Line, Tone, halt_words, short_path
from killswitch.report.result import heading
from killswitch.serve import wire

if TYPE_CHECKING:
    import asyncio

    from killswitch.cli._fast import Order
    from killswitch.switch import KillSwitch

_GAVE_UP = "`serve` stopped answering, so this command ran the halt itself"
_TRIED_AGAIN = (
    "`serve` lacks a secret or the SSH agent that this command has, so it ran the halt again itself"
)


def carry_out(run: Invocation, switch: "KillSwitch", order: "Order", *, dry_run: bool) -> HaltResult:
    """The ordinary path's halt, once it has its PIN: by `serve` if there is one, else here."""
    inventory, taken_over = switch.inventory, bool(_fast.unanswered)
    order = {**order, "halt_id": _fast.unanswered.pop() if taken_over else new_id()}
    call = None if dry_run or taken_over else wire.Call.to(str(inventory.path))
    relay = _Relay(run, order, _GAVE_UP if taken_over else "")
    scope = {key: order[key] for key in ("assets", "only")}
    with run.progress(lambda: switch.plan(order["level"], **scope), log=order["wait"]) as progress:
        result = None
        if call:
            _fast.relay_signals(call)
            _fast.offer(call, {**order, "actor": login()}, path=str(inventory.path), digest=inventory.digest)
            result = relay.follow(call, progress)
        return result or relay.run_here(switch, progress, dry_run=dry_run)


def report(call: wire.Call, order: "Order", path: str, chosen: str | None, *, as_json: bool) -> int:
    """The rest of the command, for a halt that the fast path has handed over."""
    run = Invocation(as_json=as_json)
    run.inventory_path = chosen
    try:
        code = _report(run, call, order, path)
    except Exception as error:
        from killswitch.cli._failures import explain

        # Even a bad inventory is no "nothing was done" now: `serve` has begun.
        code = min(explain(run, error), 1)
    run.outbox.flush()
    return code


def _report(run: Invocation, call: wire.Call, order: "Order", path: str) -> int:
    _introduce(run, _parse(call.heard[0])[1], path)
    relay = _Relay(run, order)
    with run.progress(lambda: relay.planned, log=order["wait"]) as progress:
        result = relay.follow(call, progress) or relay.run_here(_switch(path), progress)
    if result.refused:
        run.screen.say("`halt trading` needs no PIN.")
    return run.finish(result, halt_words(Level.parse(order["level"]), order["assets"], order["only"]))


def _introduce(run: Invocation, name: str, path: str) -> None:
    """What `Invocation.load` prints, without the cost of loading."""
    candidates = (path, os.environ.get(VARIABLE, ""), *map(os.path.expanduser, PLACES))
    if len({os.path.realpath(one) for one in candidates if os.path.lexists(os.path.expanduser(one))}) > 1:
        from killswitch.inventory import find

        shadowed = find(run.inventory_path)[1]
        run.warnings += [f"this inventory shadows {short_path(str(other))}" for other in shadowed]
    header = Line(f"{name}  {short_path(os.path.abspath(path))}", Tone.STRONG, whole=True)
    run.screen.show([header, *(Line(f"Warning: {warning}", Tone.WARN) for warning in run.warnings)])


def _switch(path: str) -> "KillSwitch":
    from killswitch.switch import KillSwitch

    return KillSwitch.from_file(path, last_good=True)


def _parse(reply: bytes) -> tuple[bytes, Any]:
    word, _, payload = reply.partition(b" ")
    return word, json.loads(payload or "null")


class _Relay:
    """One halt, whoever runs it."""

    def __init__(self, run: Invocation, order: "Order", warning: str = "") -> None:
        self._run, self._order, self._warning = run, order, warning
        self._announced = self._interrupted = False
        self._done: dict[tuple[object, ...], Step] = {}
        self.planned: list[Step] = []

    def follow(self, call: wire.Call, progress: Progress) -> HaltResult | None:
        """The result from `serve`, or None if this command must run the halt."""
        try:
            while reply := call.heard.pop(0) if call.heard else call.listen():
                word, said = _parse(reply)
                if word == b"result":
                    return HaltResult.from_dict(said)
                if word in (b"declined", b"yours"):
                    self._warning = _TRIED_AGAIN if word == b"yours" else ""
                    return None
                self._take(word, said, progress)
            self._warning = _GAVE_UP
            return None
        finally:
            self._interrupted = call.interrupted
            call.close()
            # As after a halt run here: a report that nobody reads must not make the command unstoppable.
            _fast.restore_signals()
            if self._interrupted:
                _let_the_report_out()

    def run_here(self, switch: "KillSwitch", progress: Progress, *, dry_run: bool = False) -> HaltResult:
        """Run the halt under the same id, so that what `serve` did and what this does are one halt."""

        def accept(halt: Halt, _: bool) -> None:
            self._announce(halt, progress)

        async def halt(interrupt: "asyncio.Event") -> HaltResult:
            if self._interrupted:
                interrupt.set()
            return await switch.halt_async(
                **self._order, dry_run=dry_run, on_accept=accept, on_step=progress.add, interrupt=interrupt
            )

        result = self._run.drive(halt)
        steps = (self._done.get(_key(s), s) if s.status is Status.ALREADY else s for s in result.steps)
        warnings = (*result.warnings, *filter(None, [self._warning]))
        return replace(result, steps=tuple(steps), warnings=warnings)

    def _take(self, word: bytes, said: Any, progress: Progress) -> None:
        if word == b"out":
            self.planned += map(Step.from_dict, said["planned"])
            servers, assets, only = (tuple(said[key]) for key in ("servers", "assets", "only"))
            self._announce(Halt("", Level(said["level"]), "", servers, assets, only), progress)
        elif word == b"steps":
            for step in map(Step.from_dict, said):
                progress.add(step)
                if step.status is Status.DONE:
                    self._done[_key(step)] = step

    def _announce(self, halt: Halt, progress: Progress) -> None:
        if not self._announced:
            self._announced = True
            progress.show([heading(halt)])


def _key(step: Step) -> tuple[object, ...]:
    return step.kind, step.name, step.server
