"""The shell that runs on servers, and the Python that sends it and reads its events."""

from killswitch.remote.events import Event, Outcome
from killswitch.remote.fleet import Fleet
from killswitch.remote.script import Job, quote

__all__ = ["Event", "Fleet", "Job", "Outcome", "quote"]
