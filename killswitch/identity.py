"""A halt's id and its author. The fast path imports this, so it uses only what Python has at hand."""

import os
import time


def new_id() -> str:
    """An id that sorts by time, and that two controllers will not both pick."""
    return id_prefix(time.time()) + os.urandom(2).hex()


def id_prefix(when: float) -> str:
    """How the ids that are made at this time begin."""
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(when))}-{int(when % 1 * 256):02x}"


def login() -> str:
    """The person at the keyboard, as `user@host`."""
    names = ("SUDO_USER", "LOGNAME", "USER", "LNAME", "USERNAME")
    user = next(filter(None, map(os.environ.get, names)), None)
    if not user:
        import pwd

        try:
            user = pwd.getpwuid(os.getuid()).pw_name
        except KeyError:  # A container's uid may have no name.
            user = str(os.getuid())
    return f"{user}@{os.uname().nodename.partition('.')[0]}"
