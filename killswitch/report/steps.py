"""Steps as lines: what went wrong, what deserves a remark, what is planned, and the totals."""

from collections.abc import Iterable, Iterator, Sequence

from killswitch.model import Kind, Status, Step
from killswitch.report.folding import Finding, folded, names
from killswitch.report.lines import Line, Tone

__all__ = ["failure_lines", "names", "plan_lines", "remark_lines", "target", "total_lines"]

_VERIFIED = (Status.DONE, Status.ALREADY)

# What to call each kind of step, in a halt and in a resume.
_PLANS = {
    Kind.DAEMON: ("Stop", "Start"),
    Kind.VENUE: ("Cancel orders at", "Reopen"),
    Kind.REGISTRY: ("Revoke tokens in", "Restore tokens in"),
    Kind.ENV_FILE: ("Lock", "Unlock"),
    Kind.HOOK: ("Run hook", "Undo hook"),
    Kind.RECORD: ("Close the gates on", "Release the halt on"),
}
_TOTALS = {
    Kind.DAEMON: ("Stopped", "Daemons restored:"),
    Kind.VENUE: ("Venues cleared:", "Venues reopened:"),
    Kind.REGISTRY: ("Registries revoked:", "Registries restored:"),
    Kind.ENV_FILE: ("Env files locked:", "Env files unlocked:"),
    Kind.HOOK: ("Hooks run:", "Hooks undone:"),
    Kind.RECORD: ("Servers with gates closed:", "Servers released:"),
}


def target(step: Step) -> str:
    """What the step acts on, with its kind where the name alone would not say."""
    if step.kind is Kind.RECORD:
        return "record" if step.server else step.name
    return step.name if step.kind in (Kind.DAEMON, Kind.ENV_FILE) else f"{step.kind} {step.name}"


def in_order(steps: Iterable[Step]) -> list[Step]:
    """Known failures before unknowns, then by server, however the results arrived."""
    return sorted(steps, key=lambda step: (step.status is not Status.FAILED, step.server or ""))


def failure_lines(steps: Iterable[Step], *, halting: bool = True) -> list[Line]:
    """The failed and unknown steps, folded."""
    failures = in_order(step for step in steps if not step.ok)
    blind = {(s.server, s.detail) for s in failures if s.kind is Kind.DAEMON and s.status is Status.UNKNOWN}

    def finding(step: Step) -> Finding:
        lost = step.status is Status.UNKNOWN and (step.server, step.detail) in blind
        advice = "assume running" if lost and halting and "assume running" not in step.detail else ""
        detail = "; ".join(filter(None, (step.detail, advice)))
        name = "" if step.kind is Kind.RECORD and step.status is Status.UNKNOWN else target(step)
        return Finding(step.status.upper(), Tone.BAD, step.server, name, detail)

    return folded(map(finding, failures))


def remark_lines(steps: Iterable[Step]) -> list[Line]:
    """The steps that do not fail the run, but are not a plain success either."""
    remarks = [(_remark(step), step) for step in in_order(steps) if step.ok]
    return folded(
        Finding(label, Tone.WARN if label != "NOTE" else Tone.PLAIN, step.server, target(step), step.detail)
        for wanted in ("EXCUSED", "UNVERIFIED", "SPARED", "NOTE")
        for label, step in remarks
        if label == wanted
    )


def _remark(step: Step) -> str:
    if step.excused:
        return "EXCUSED"
    if step.unverified:
        return "UNVERIFIED"
    if step.spared:
        return "SPARED"
    return "NOTE" if step.detail and step.status in _VERIFIED else ""


def plan_lines(steps: Iterable[Step], *, halting: bool = True) -> list[Line]:
    """The planned steps, folded: `Stop btc-bot, maker on trade[01-04]`."""
    planned = [step for step in steps if step.status is Status.PLANNED]
    return [
        line
        for kind, verbs in _PLANS.items()
        for line in _plan_of_kind(verbs[not halting], [step for step in planned if step.kind is kind])
    ]


def _plan_of_kind(verb: str, steps: Sequence[Step]) -> Iterator[Line]:
    targets: dict[tuple[str | None, str], list[str]] = {}
    for step in steps:
        targets.setdefault((step.server, step.detail), []).append(step.name)
    servers: dict[tuple[str, str, bool], list[str]] = {}
    for (server, detail), found in targets.items():
        servers.setdefault((names(sorted(found)), detail, server is None), []).append(server or "")
    for (what, detail, here), where in servers.items():
        if steps[0].kind is Kind.RECORD:
            yield Line(f"{verb} {'the controller' if here else names(where)}")
        else:
            yield Line(f"{verb} {what}" if here else f"{verb} {what} on {names(where)}")
        if detail:
            yield Line(f"  {detail}")


def total_lines(steps: Sequence[Step], *, halting: bool = True) -> list[Line]:
    """`Stopped 113 of 118, 2 can restart`, and the like for each other kind of step."""
    lines: list[Line] = []
    for kind, verbs in _TOTALS.items():
        due = [step for step in steps if step.kind is kind and not step.spared]
        if kind is Kind.RECORD:  # Worth a line only if nothing else was due.
            due = [step for step in due if step.server and not lines]
        if due:
            verified = [step for step in due if step.status in _VERIFIED]
            asides = _asides(verified) if halting and kind is Kind.DAEMON else []
            lines.append(Line(", ".join([f"{verbs[not halting]} {len(verified)} of {len(due)}", *asides])))
    return lines


def unheld(steps: Iterable[Step]) -> list[Step]:
    """The daemons that are down, with nothing to keep them so."""
    down = (step for step in steps if step.kind is Kind.DAEMON and step.status in _VERIFIED)
    return [step for step in down if not step.held and not step.spared]


def _asides(stopped: list[Step]) -> list[str]:
    already = sum(step.status is Status.ALREADY for step in stopped)
    figures = ((len(unheld(stopped)), "can restart"), (already, "already down"))
    return [f"{number} {words}" for number, words in figures if number]
