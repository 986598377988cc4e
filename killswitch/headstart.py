"""Starts a cold halt's `ssh` logins while Python is still importing the rest.

It repeats the logins that last worked for this very inventory. They are only a guess: one is used
if the halt goes on to ask for exactly that command in exactly that environment, and else is ended.
"""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence

from killswitch.private import PrivateFile

Child = subprocess.Popen[bytes]
_VERSION = 1

_begun: list[tuple[Child, dict[str, str]]] = []


@contextlib.contextmanager
def logins(inventory_path: str, inventory_text: bytes) -> Iterator[None]:
    """Begin them, and at the end hang up on those that were not used."""
    try:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            _begin(inventory_path, hashlib.sha256(inventory_text).hexdigest())
        yield
    finally:
        while _begun:
            with _begun.pop()[0] as child, contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)


def start(command: Sequence[str], environment: Mapping[str, str], cwd: str | None = None) -> Child:
    """Run a program on three pipes, or take over the same one that has a head start."""
    for begun in _begun:
        if (begun[0].args, begun[1], None) == (command, environment, cwd):
            _begun.remove(begun)
            return begun[0]
    return _spawn(command, environment, cwd)


def remember(
    inventory_path: os.PathLike[str],
    digest: str,
    secrets: Collection[str],
    commands: Collection[Sequence[str]],
) -> None:
    """Keep these logins for the next halt. `secrets` names the variables that they must not inherit."""
    file = PrivateFile(inventory_path, "logins")
    ordered = sorted(map(list, commands))
    kept = {"version": _VERSION, "digest": digest, "secrets": sorted(secrets), "commands": ordered}
    data, (earlier, _) = json.dumps(kept).encode(), file.read() or (b"", 0)
    if data != earlier:
        with contextlib.suppress(OSError):
            file.write(data)


def for_ssh(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment in which `ssh` never prompts."""
    adjusted = {**environment, "SSH_ASKPASS_REQUIRE": "never"}
    # ssh runs a ProxyCommand with $SHELL, and a service account's refuses to run anything.
    if environment.get("SHELL", "").endswith(("/nologin", "/false")):
        adjusted["SHELL"] = "/bin/sh"
    return adjusted


def _begin(inventory_path: str, digest: str) -> None:
    data, _ = PrivateFile(inventory_path, "logins").read() or (b"", 0)
    kept = json.loads(data)
    if (kept["version"], kept["digest"]) == (_VERSION, digest):
        environment = for_ssh(
            {name: text for name, text in os.environ.items() if name not in kept["secrets"]}
        )
        for command in kept["commands"]:
            _begun.append((_spawn(command, environment, None), environment))


def _spawn(command: Sequence[str], environment: Mapping[str, str], cwd: str | None) -> Child:
    # In a session of its own, Ctrl-C does not reach it and it has no terminal to prompt on.
    pipe = subprocess.PIPE
    return subprocess.Popen(
        command, 0, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, cwd=cwd, start_new_session=True
    )
