"""The `killswitch` command. Each module here without an underscore is one subcommand."""

import gc
import os
import sys


def main(arguments: list[str] | None = None) -> int:
    """Run one command line, and return its exit code."""
    _occupy_standard_descriptors()
    gc.set_threshold(20_000)  # Start-up makes many objects and no garbage.
    if arguments is None:
        arguments = sys.argv[1:]
        # Wherever rich is installed, structlog spends 100 ms on it, for a renderer that we never use.
        sys.modules.setdefault("rich", None)  # type: ignore[arg-type]
    try:
        from killswitch.cli import _fast

        if (code := _fast.halt(arguments)) is not None:
            return code
        from killswitch.cli._app import dispatch

        return dispatch(arguments)
    except KeyboardInterrupt:  # During the imports, or while a stalled reader holds up the last lines.
        return 1


def _occupy_standard_descriptors() -> None:
    """After `>&-`, the next socket or database to open would be given the report."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
