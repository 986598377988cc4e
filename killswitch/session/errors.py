"""What a session raises."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from killswitch.session.policy import Refusal
    from killswitch.session.questions import Question


class SessionError(Exception):
    """The request could not be carried out, and nothing was changed."""


class PolicyError(Exception):
    """The policy refused one act. The agent may go on with others."""

    def __init__(self, refusal: "Refusal") -> None:
        super().__init__(refusal)
        self.refusal = refusal


class AwaitingAnswer(BaseException):
    """A person must answer first. The root's turn catches this; tool error handling must not."""

    def __init__(self, question: "Question | None" = None) -> None:
        super().__init__(question)
        self.question = question

    def __str__(self) -> str:
        return "paused until a person answers; see `killswitch agent questions`"
