"""Fleet halts, as a process on a server sees them. Every check lists the folder afresh."""

import os

from killswitch.gate import evidence
from killswitch.gate.errors import StopInterrupt

DEFAULT_DIR = "/var/lib/killswitch"


def check_trading(asset: str | None = None) -> None:
    """Raise `StopInterrupt` at level 2 and up, or if `asset` is halted. Do not call it for cancels.

    Only a check that names its asset counts as evidence that lets an asset halt spare this daemon.
    """
    check_asset(asset, witness=asset is not None)


def check_agents() -> None:
    """Raise `StopInterrupt` at level 3 and up."""
    _, names = _listing()
    if names:
        _judge(3, None)


def check_asset(asset: str | None, *, witness: bool) -> None:
    """`check_trading`, with the choice of leaving evidence."""
    folder, names = _listing()
    usable = isinstance(asset, str) and asset.strip()
    if witness and usable:
        if folder:
            evidence.keep(folder)
        else:
            evidence.drop()
    if names:
        _judge(2, asset if usable else "")
    if not usable and asset is not None:
        raise ValueError(f"{asset!r} is not an asset; give its name as text, such as 'BTC-USD'")


def _judge(level: int, asset: str | None) -> None:
    from killswitch.gate import records

    # A record that went between the listing and the reading was released, but a partial resume wrote
    # its replacement first. So look again; one that is still listed and missing cannot be read.
    try:
        records.judge(*_listing(), level, asset, patient=True)
    except FileNotFoundError:
        records.judge(*_listing(), level, asset, patient=False)


def _listing() -> tuple[str, list[str]]:
    """The folder, or "" if this server has none yet, and the names in its `halts`."""
    chosen = os.environ.get("KILLSWITCH_DIR")
    folder = chosen or DEFAULT_DIR
    try:
        return folder, os.listdir(folder + "/halts")
    except FileNotFoundError:
        return _never_halted(folder, bool(chosen))
    except OSError as error:
        remedy = "let this user list it (chmod a+rx), or set KILLSWITCH_DIR to the server's `dir`"
        raise _blind(f"cannot list {folder}/halts ({error.strerror}); {remedy}") from None


def _never_halted(folder: str, chosen: bool) -> tuple[str, list[str]]:
    """No `halts` yet is no halt, unless the way there is broken."""
    present = os.access(folder, os.F_OK)
    missing = folder + "/halts" if present else folder
    # The cheap test comes first, because many servers stay in this state for years.
    dangling = os.access(missing, os.F_OK, follow_symlinks=False) and not os.access(missing, os.F_OK)
    if dangling or (chosen and not present):
        remedy = "mount or create it, or correct KILLSWITCH_DIR"
        raise _blind(f"{missing} is missing, so no halt could be seen; {remedy}")
    return folder if present else "", []


def _blind(reason: str) -> StopInterrupt:
    evidence.drop()
    return StopInterrupt(reason, "the gate", level=4).about("full stop assumed")
