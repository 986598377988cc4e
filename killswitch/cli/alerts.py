"""`killswitch alerts test`: which rule a payload would hit."""

from typing import TYPE_CHECKING, BinaryIO

import click

from killswitch.cli._command import epilog, shared_options, subcommand
from killswitch.cli._invocation import Invocation
from killswitch.model import UsageError
from killswitch.report.lines import Line, Tone

if TYPE_CHECKING:
    from killswitch.alerts.rules import Ruling
    from killswitch.inventory.sections.serve import Alerts, AlertSource

_EXAMPLES = """
    killswitch alerts test payload.json
    killswitch alerts test --source prom - < payload.json
"""

alerts = click.Group(
    "alerts", help="Try alert rules without halting.", params=shared_options(), epilog=epilog(_EXAMPLES)
)


@subcommand("test", parent=alerts, examples=_EXAMPLES)
@click.argument("file", type=click.File("rb"))
@click.option("--source", metavar="NAME", help="Who sent it. Default: the one source that could have.")
def test(run: Invocation, file: BinaryIO, source: str | None) -> int:
    """Say which rule each alert in a payload would hit.

    It opens no connection, needs no secret and changes nothing.
    """
    from killswitch.alerts import payloads
    from killswitch.alerts.receipts import Outcome
    from killswitch.alerts.rules import judge

    section = run.load().alerts
    body = file.read(payloads.LARGEST_BODY + 1)
    if len(body) > payloads.LARGEST_BODY:
        raise UsageError(f"{file.name} is over 4 MB, which serve would refuse; send fewer alerts at a time")
    try:
        sender = _sender(section, source, payloads.kinds_of(payloads.decode(body)))
        delivery = payloads.parse(sender, body, now=None)
    except payloads.BadPayload as error:
        raise UsageError(f"{file.name}: {error}") from None
    rulings = [judge(section, sender.name, alert) for alert in delivery.alerts]
    lines = [
        Line(f"As if from {sender.name} ({sender.kind})"),
        *(line for one in rulings for line in _lines(one)),
    ]
    if delivery.truncated:
        lines.append(Line(f"Warning: the sender left out {delivery.truncated} more", Tone.WARN))
    outcomes = [{**Outcome.offline(one).to_dict(), "labels": one.alert.labels} for one in rulings]
    document = {"source": sender.name, "alerts": outcomes, "truncated": delivery.truncated}
    run.report(document, lines if rulings else [*lines, Line("It holds no alert.")])
    return 0


def _sender(section: "Alerts", name: str | None, kinds: tuple[str, ...]) -> "AlertSource":
    from killswitch.inventory.errors import quoted, suggest

    if name is not None:
        if name not in section.sources:
            raise UsageError(f"there is no alert source {quoted(name)}; {suggest(name, section.sources)}")
        return section.sources[name]
    for kind in kinds:
        able = [source for source in section.sources.values() if source.kind == kind]
        if len(able) > 1 and any(rule.sources for rule in section.rules):
            raise UsageError(f"{' or '.join(one.name for one in able)} could have sent this; add --source")
        if able:
            return able[0]
    raise UsageError(
        f"this is a payload of kind {kinds[0]}, and alerts.sources has none; add one, or use --source"
    )


def _lines(ruling: "Ruling") -> list[Line]:
    lines = [Line(), Line(ruling.alert.name, Tone.STRONG)]
    lines += [Line(f"  rule {trial.rule} is a dry run: it would {trial}") for trial in ruling.trials]
    if ruling.order:
        lines += [Line(f"  {flaw}", Tone.WARN) for flaw in ruling.flaws]
        return [*lines, Line(f"  rule {ruling.order.rule} would {ruling.order}", Tone.WARN)]
    if ruling.trials and not ruling.flaws:
        return lines
    labels = ", ".join(f"{name}={value}" for name, value in ruling.alert.labels.items())
    return [*lines, Line(f"  no halt: {ruling.why_not}"), Line(f"  labels: {labels or 'none'}")]
