"""What the controller remembers of one inventory: its halts, its notes and the audit log."""

from killswitch.journal.journal import Journal

__all__ = ["Journal"]
