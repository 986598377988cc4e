"""KillSwitch: the one path that every front end takes."""

from killswitch.switch.api import KillSwitch

__all__ = ["KillSwitch"]
