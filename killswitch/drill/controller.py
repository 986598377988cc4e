"""The checks on the controller itself: the PIN, the journal, `serve`, hooks and notifiers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from killswitch.actions import hooks
from killswitch.drill import passes
from killswitch.drill.result import check
from killswitch.inventory import Inventory, MissingSecret
from killswitch.model import Kind, Level, Role, Status, Step
from killswitch.report.folding import names
from killswitch.serve.asking import arming
from killswitch.switch import guards
from killswitch.switch.context import Context
from killswitch.text import printable
from killswitch.threads import in_thread

_UNARMED = {
    "absent": "no serve runs for this user and inventory, so a halt logs in first; run `killswitch serve`",
    "silent": "serve does not answer; restart it",
    "different": "serve holds another version of the inventory; its output says why it has not reloaded",
}


async def pin(inventory: Inventory, given: str | None) -> Step:
    """A hash must be set, and a PIN that was given must fit it."""
    if inventory.pin_hash is None:
        remedy = "put what `killswitch pin` prints in pin_hash, or write none"
        return check("PIN", None, f"no PIN is set, so levels 3 and 4 are refused; {remedy}")
    if not guards.needs_pin(inventory, Level.ALL):
        return check("PIN", None, "", "the inventory asks for none")
    if not given:
        return replace(check("PIN", None, "", "one is set; KILLSWITCH_PIN would try it"), unverified=True)
    wrong = await guards.check_pin(inventory, Level.ALL, given)
    flaw = "this PIN does not fit pin_hash; find the right one, or set another with `killswitch pin`"
    return check("PIN", None, flaw if wrong else "", "it is right")


async def journal(context: Context) -> Step:
    """A halt goes ahead without the journal, but then this controller does not remember it."""
    kept = await context.ask_journal(passes.note_start, False)
    flaw = "the journal cannot be written; make KILLSWITCH_STATE_DIR a writable folder"
    return check("journal", None, "" if kept else flaw)


async def serve(inventory: Inventory) -> Step:
    """Not being armed fails only if something in the inventory depends on `serve`."""
    found = await in_thread(lambda: arming(inventory))
    trouble = _UNARMED.get(found.serve, "")
    if found.unarmed:
        trouble = f"serve has no connection to {names(found.unarmed, limit=6)}; its output says why"
    uses = {
        "alerts": inventory.alerts.sources,
        "the page": inventory.serve.listen,
        "leases": any(server.lease for server in inventory.servers.values()),
    }
    needed = ", ".join(name for name, used in uses.items() if used)
    if trouble and needed:
        return check("serve", None, f"{trouble} (needed for {needed})")
    return check("serve", None, "", "" if trouble else "armed with this inventory", trouble)


def hook(inventory: Inventory, name: str) -> Step:
    """A hook may do anything, so it is not run."""
    alone = replace(inventory, hooks={name: inventory.hooks[name]})
    if lacks := [problem.removeprefix(f"hook {name}: ") for problem in hooks.problems(alone)]:
        return Step(Kind.HOOK, name, None, Status.FAILED, detail=printable("; ".join(lacks)))
    return Step(Kind.HOOK, name, None, Status.DONE, detail="only a live drill runs it", unverified=True)


def notifiers(inventory: Inventory) -> Iterator[Step]:
    """Whether each has its secrets. Nothing is sent."""
    for name, one in inventory.notify.items():
        try:
            secrets = (one.slack, one.pagerduty, one.webhook, one.url, one.secret, *one.headers.values())
            for secret in filter(None, secrets):
                secret.reveal()
        except MissingSecret as error:
            yield check(f"notifier {name}", None, str(error))
        else:
            yield check(f"notifier {name}", None, "", "its secrets are set")


def emptiness(inventory: Inventory) -> Iterator[Step]:
    """A new inventory has its daemons in comments, and a pass would call it ready."""
    stoppable = any(daemon.role is not Role.PROTECTED for daemon in inventory.daemons.values())
    if not (stoppable or inventory.venues or inventory.registries or inventory.env_files or inventory.hooks):
        flaw = "no halt would stop anything; list what runs on the servers under `daemons`, each with a role"
        yield check("daemons", None, flaw)


def strangers(hosts: Sequence[str], source: str) -> list[Step]:
    """A failure for each host of an Ansible inventory that the kill switch does not know."""
    flaw = f"it is in {source}, but no halt would reach it; add it under `servers`"
    known = check("inventory", None, "", f"has every host of {source}")
    return [check("inventory", printable(host), flaw) for host in hosts] or [known]
