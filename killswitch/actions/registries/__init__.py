"""Revoking and restoring tokens: in SQLite, in PostgreSQL, or with the user's own commands."""

from killswitch.actions.registries.steps import census, rehearse, restore, revoke
from killswitch.actions.registries.verdicts import Census

__all__ = ["Census", "census", "rehearse", "restore", "revoke"]
