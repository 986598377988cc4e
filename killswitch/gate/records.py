"""What the records in a `halts` folder forbid. Loaded only once there is one."""

import os

from killswitch.assets import covers
from killswitch.gate.errors import StopInterrupt

_TITLES = {1: "asset halt", 2: "trading halt", 3: "agent freeze", 4: "full stop"}
_LARGEST = 1 << 24
_CACHED = 256


class _Record:
    """One halt. `assets` is None when it must be taken to cover them all."""

    def __init__(self, assets: list[str] | None, reason: str, actor: str = "", at: str = "") -> None:
        self.assets, self.reason, self.actor, self.at = assets, reason, actor, at


# Keyed by the bytes, which are read on every check: this saves the parsing and can never be stale.
_parsed: dict[bytes, _Record] = {}


def judge(folder: str, names: list[str], lowest: int, asset: str | None, *, patient: bool) -> None:
    """Raise for the highest record of level `lowest` or up, or for an asset halt that covers `asset`.

    With `asset` None, asset halts do not count; with "", only those that cover everything do.
    If `patient`, a record that has gone raises FileNotFoundError.
    """
    for level, name in sorted(((_level(name), name) for name in names), reverse=True):
        if level < lowest and (level != 1 or asset is None):
            continue
        record = _read(f"{folder}/halts/{name}", patient)
        what = _TITLES[level]
        if level == 1 and record.assets is not None:
            if not (asset and any(covers(halted, asset) for halted in record.assets)):
                continue
            what += f" of {asset}"
        raise StopInterrupt(record.reason, record.actor, record.at, level).about(what)


def _level(name: str) -> int:
    """The level in `<level>-<id>.json`, or 0 for any other file, such as one still being written."""
    digits, dash, _ = name.partition("-")
    return min(int(digits), 4) if dash and digits.isdecimal() and name.endswith(".json") else 0


def _read(path: str, patient: bool) -> _Record:
    try:
        # O_NONBLOCK: a pipe under that name must not hang the check.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            data = os.read(descriptor, min(os.fstat(descriptor).st_size, _LARGEST))
        finally:
            os.close(descriptor)
        return _parsed.get(data) or _parse(data)
    except (OSError, ValueError, RecursionError) as error:
        if patient and isinstance(error, FileNotFoundError):
            raise
        cause = error.strerror if isinstance(error, OSError) else "not a record that this version knows"
        return _Record(None, f"cannot read {path} ({cause}), so it covers every asset until it is resumed")


def _parse(data: bytes) -> _Record:
    import json

    fields = json.loads(data)
    if not isinstance(fields, dict) or fields.get("version", 1) != 1:
        raise ValueError("unknown format")
    assets = fields.get("assets")
    if not (isinstance(assets, list) and assets and all(isinstance(a, str) and a.strip() for a in assets)):
        assets = None
    reason, actor, at = (str(fields.get(key) or "") for key in ("reason", "actor", "started_at"))
    if len(_parsed) >= _CACHED:
        _parsed.clear()
    record = _parsed[data] = _Record(assets, reason, actor, at)
    return record
