"""The `killswitch` command. It begins in `entry`, and `app` names the module of each subcommand."""

from killswitch.cli.entry import main

__all__ = ["main"]
