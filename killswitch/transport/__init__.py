"""A shell on a server: through asyncssh, through the system `ssh`, or on this machine."""

from killswitch.transport.connector import Connector
from killswitch.transport.shell import Shell, Unreachable

__all__ = ["Connector", "Shell", "Unreachable"]
