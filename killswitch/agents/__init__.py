"""What `killswitch agent` and the page do to agents, on this machine or on a server."""

from killswitch.agents.operations import operate

__all__ = ["operate"]
