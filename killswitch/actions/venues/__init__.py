"""Cancelling open orders. `controller` is the switch's side, and all else runs in a worker process."""

HEARTBEAT = 1.0
LINE_LIMIT = 1 << 26
