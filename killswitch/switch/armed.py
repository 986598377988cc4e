"""What enforcement and leases need from `serve`."""

from typing import Protocol

from killswitch.inventory import Server
from killswitch.remote import Job, Outcome


class Kept(Protocol):
    """The connections that it keeps."""

    def is_armed(self, name: str) -> bool:
        """Whether this server has one that answers."""

    async def until_armed(self, name: str) -> None:
        """Return once it has."""

    async def ask(self, server: Server, job: Job) -> Outcome:
        """Run a job on it, or fail at once without one."""


class Log(Protocol):
    """Its output and its audit log."""

    def __call__(self, event: str, text: str, **fields: object) -> None:
        """Print the text and log the event, without waiting for either."""
