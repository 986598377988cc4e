"""What a halt is about to stop, for the person who is asked to allow it."""

from collections.abc import Mapping, Sequence

from killswitch.model import Kind, Level, Role, Step
from killswitch.report.folding import names
from killswitch.report.lines import Line, Tone
from killswitch.text import count

_ROLES = (
    (Level.TRADING, Role.TRADING, "stop trading"),
    (Level.AGENTS, Role.AGENT, "stop agents"),
    (Level.ALL, Role.SERVICE, "stop services"),
)
_KINDS = {
    Kind.VENUE: "cancel orders",
    Kind.REGISTRY: "revoke tokens",
    Kind.HOOK: "run hooks",
}


def stakes(level: Level, plan: Sequence[Step], roles: Mapping[str, Role]) -> list[Line]:
    """A few lines, however large the fleet. A role with no daemon is named too, since its gates close."""
    servers = count(len({step.server for step in plan if step.server}), "server")
    daemons = [step.name for step in plan if step.kind is Kind.DAEMON]
    acts = [(act, [n for n in daemons if roles.get(n) is role]) for due, role, act in _ROLES if level >= due]
    for kind, act in _KINDS.items():
        if targets := [step.name for step in plan if step.kind is kind]:
            acts.append((act, targets))
    lines = [Line(f"  {act}: {names(found, limit=6) or 'gates only'}") for act, found in acts]
    if files := sum(step.kind is Kind.ENV_FILE for step in plan):
        lines.append(Line(f"  lock env files: {files}"))
    return [Line(f"This {level.title} on {servers} will", Tone.STRONG), *lines]
