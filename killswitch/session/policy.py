"""Named layers of allow and deny rules, and what they decide. Nothing here is stored."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from types import MappingProxyType

from killswitch.gate.files import required
from killswitch.session import targets

ACTS = ("read", "write", "exec", "net", "tool")
EFFECTS = ("allow", "deny")


def one_of(word: str, words: tuple[str, ...], what: str) -> str:
    """A misspelt word must not become a rule that never matches."""
    if word not in words:
        raise ValueError(f"{word!r} is not {what}; use one of {', '.join(words)}")
    return word


@dataclass(frozen=True, slots=True)
class Rule:
    """Made by `allow` or `deny`."""

    effect: str
    act: str
    target: str
    enabled: bool = True

    def __post_init__(self) -> None:
        one_of(self.effect, EFFECTS, "an effect")
        one_of(self.act, ACTS, "an act")
        required(self.target, "target")

    def __str__(self) -> str:
        return f"{self.effect} {self.act} {self.target}"


def allow(act: str, target: str, *, enabled: bool = True) -> Rule:
    """A rule that permits `act` on `target`, unless a deny also matches."""
    return Rule("allow", act, targets.pattern(act, required(target, "target"), deny=False), enabled)


def deny(act: str, target: str, *, enabled: bool = True) -> Rule:
    """A rule that refuses `act` on `target`, whatever else matches."""
    return Rule("deny", act, targets.pattern(act, required(target, "target"), deny=True), enabled)


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why an act was refused. `layer` is None when no layer's rule decided it."""

    act: str
    target: str
    rule: str
    layer: str | None = None

    def __str__(self) -> str:
        layer = "" if self.layer is None else f" in layer {self.layer!r}"
        return f"{self.act} {self.target!r} is refused by `{self.rule}`{layer}"


class Policy:
    """Deny wins, in whichever layer; with no match, `default` ("allow" or "deny") applies.

    With `target_gate`, a network target also needs an allow rule or a person's approval.
    """

    def __init__(
        self, layers: Mapping[str, Iterable[Rule]] | None = None, *, default: str, target_gate: bool = False
    ) -> None:
        self.layers = MappingProxyType({name: tuple(rules) for name, rules in (layers or {}).items()})
        self.default = one_of(default, EFFECTS, "a default")
        self.target_gate = bool(target_gate)

    def judge(self, act: str, target: str, approved: Iterable[str] = ()) -> Refusal | None:
        """None if the act may happen. `approved` holds normalised targets of this act."""
        one_of(act, ACTS, "an act")
        try:
            real = targets.normalise(act, target)
        except ValueError as error:
            return Refusal(act, target[:200], f"unreadable target: {error}")
        rules = [(n, r) for n, layer in self.layers.items() for r in layer if r.enabled and r.act == act]
        for name, rule in rules:
            if rule.effect == "deny" and targets.denies(act, rule.target, target, real):
                return Refusal(act, real, str(rule), name)
        if real in approved or any(
            r.effect == "allow" and targets.allows(act, r.target, real) for _, r in rules
        ):
            return None
        if act == "net" and self.target_gate:
            return Refusal(act, real, "target gate")
        return None if self.default == "allow" else Refusal(act, real, "default deny")


OPEN = Policy(default="allow")


def bequest(policy: Policy) -> Policy:
    """What a child takes: the target gate and the denies, but those for `net` only with the gate on."""
    layers = {
        name: [r for r in rules if r.effect == "deny" and (policy.target_gate or r.act != "net")]
        for name, rules in policy.layers.items()
    }
    kept = {name: rules for name, rules in layers.items() if rules}
    return Policy(kept, default="allow", target_gate=policy.target_gate)


def combine(inherited: Policy, own: Policy) -> Policy:
    """A session's own policy cannot shed what it inherited, even by reusing a layer's name."""
    names = {**inherited.layers, **own.layers}
    layers = {name: inherited.layers.get(name, ()) + own.layers.get(name, ()) for name in names}
    return Policy(layers, default=own.default, target_gate=inherited.target_gate or own.target_gate)


def dump(policy: Policy) -> str:
    """The policy as the database keeps it."""
    layers = {name: [asdict(rule) for rule in rules] for name, rules in policy.layers.items()}
    return json.dumps({"layers": layers, "default": policy.default, "target_gate": policy.target_gate})


def load(text: str) -> Policy:
    """The reverse of `dump`. Raises ValueError for anything else."""
    try:
        fields = json.loads(text)
        layers = {name: [Rule(**rule) for rule in rules] for name, rules in fields["layers"].items()}
        return Policy(layers, default=fields["default"], target_gate=fields["target_gate"])
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("not a policy") from error
