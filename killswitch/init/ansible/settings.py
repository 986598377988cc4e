"""A host's Ansible variables as a server's keys."""

import os
import re
import shlex
from collections.abc import Iterator

from killswitch.init.ansible.graph import Variables
from killswitch.init.entries import Entry, accepts_server
from killswitch.inventory.fields import boolean

# Where a host has both, Ansible's SSH plugin takes the later one.
_KEYS = {
    "ansible_host": "address",
    "ansible_ssh_host": "address",
    "ansible_port": "port",
    "ansible_ssh_port": "port",
    "ansible_user": "user",
    "ansible_ssh_user": "user",
    "ansible_private_key_file": "identity_file",
    "ansible_ssh_private_key_file": "identity_file",
    "ansible_become": "sudo",
}
_ARGUMENTS = ("ansible_ssh_args", "ansible_ssh_common_args", "ansible_ssh_extra_args")
_PASSWORD = re.compile(r"ansible_(ssh_|become_|sudo_)?pass(word)?")
_SSH = re.compile(r"(ansible\.\w+\.)?(ssh|smart|paramiko(_ssh)?)")
_LOCAL = re.compile(r"(ansible\.\w+\.)?local")
_BASTION = re.compile(r"ssh (?:-q )?(?:-W \[?%h\]?:%p (?:-q )?([^\s-]\S*)|([^\s-]\S*) -W \[?%h\]?:%p)")


class Settings:
    """`entry` is the server, and `left_out` says what of its connection could not be carried over."""

    def __init__(self, variables: Variables) -> None:
        self.entry: Entry = {}
        self.left_out: list[str] = []
        self.connection = str(variables.get("ansible_connection") or "ssh")
        if _LOCAL.fullmatch(self.connection):
            self.entry["local"] = True
        for name, key in _KEYS.items():
            if variables.get(name) not in (None, ""):
                self._take(name, key, variables[name])
        for name in _ARGUMENTS:
            self._take_arguments(name, variables.get(name) or "")
        self._check_sudo(variables)
        for name in map(str, variables):
            if _PASSWORD.fullmatch(name):
                self.left_out.append(f"{name}, since killswitch needs keys and sudo without a password")
            elif name not in _KEYS and name.strip().lower() in _KEYS:
                self.left_out.append(f"{name}, which Ansible ignores too unless it is in lower case")

    @property
    def reachable(self) -> bool:
        return bool(_SSH.fullmatch(self.connection) or _LOCAL.fullmatch(self.connection))

    def _take(self, name: str, key: str, value: object) -> None:
        text = str(value)
        if isinstance(value, dict | list) or "{{" in text or "{%" in text:
            self.left_out.append(f"{name}, which is a template or a vault; set `{key}` by hand")
        elif not accepts_server(key, text := _normal(key, text)):
            self.left_out.append(f"{name}, which is not a valid `{key}`; set that by hand")
        else:
            self.entry[key] = boolean(text) if key == "sudo" else text

    def _take_arguments(self, name: str, arguments: object) -> None:
        for option, value in _options(str(arguments)):
            bastion = _BASTION.fullmatch(value) if option == "proxycommand" else None
            if option == "proxyjump" or bastion:
                self._take(name, "jump", bastion[1] or bastion[2] if bastion else value)
            elif option == "userknownhostsfile" and value != os.devnull and " " not in value:
                self._take(name, "known_hosts", value)
            elif not option.startswith("control"):
                self.left_out.append(f"{option} in {name}; if it is needed, put it in ~/.ssh/config")

    def _check_sudo(self, variables: Variables) -> None:
        for name, usual in (("ansible_become_method", "sudo"), ("ansible_become_user", "root")):
            if self.entry.get("sudo") and str(variables.get(name) or usual).rpartition(".")[2] != usual:
                self.left_out.append(f"ansible_become, since {name} is not {usual}")
                del self.entry["sudo"]


def _normal(key: str, text: str) -> str:
    if key == "sudo":
        return {"y": "yes", "1": "yes", "n": "no", "0": "no"}.get(text.lower(), text)
    # Ansible starts a relative path at the current folder, and an inventory at its own.
    return os.path.abspath(text) if key in ("identity_file", "known_hosts") and text[0] != "~" else text


def _options(arguments: str) -> Iterator[tuple[str, str]]:
    """ssh's arguments as lower-case option names, or flags, and their values."""
    try:
        words = iter(shlex.split(arguments))
    except ValueError:
        words = iter(["everything"])
    for word in words:
        if word.startswith("-J"):
            yield "proxyjump", word[2:] or next(words, "")
        elif word.startswith("-o") and (found := re.match(r"(\w+)[= ]+(.+)", word[2:] or next(words, ""))):
            yield found[1].lower(), found[2].strip("\"'")
        elif word != "-C":
            yield (word[:2] if word.startswith("-") else "other text"), ""
