"""An agent's loop under a person's control: policy, steering, questions and children."""

from killswitch.session.operator import Operator
from killswitch.session.policy import Policy, PolicyError, Refusal, Rule, allow, deny
from killswitch.session.questions import Answer, AwaitingAnswer, Question
from killswitch.session.session import Session, Trigger, current, spawn
from killswitch.session.store import SessionError
from killswitch.session.turn import Interrupted, Step, Turn

__all__ = [
    "Answer",
    "AwaitingAnswer",
    "Interrupted",
    "Operator",
    "Policy",
    "PolicyError",
    "Question",
    "Refusal",
    "Rule",
    "Session",
    "SessionError",
    "Step",
    "Trigger",
    "Turn",
    "allow",
    "current",
    "deny",
    "spawn",
]
