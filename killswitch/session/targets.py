"""How the target of an act is spelled, and whether a rule's pattern covers it.

A deny covers a target under any of its spellings. An allow must cover what the target really is.
"""

import contextlib
import ipaddress
import os
import re
import socket
import sys
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

_FILES = ("read", "write")
_LONGEST = 1 << 17
_HOST = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_DOMAIN_PATTERN = re.compile(r"[a-z0-9_*?-]+(\.[a-z0-9_*?-]+)*")
_LITERAL_FOLDERS = re.compile(r"([^*?]*)(?:/|$)")
_SHELL_OPERATORS = re.compile(r"[;&|\n`()<>]+")
# The usual macOS disk takes `.ENV` for `.env`.
_fold = str.casefold if sys.platform == "darwin" else str


def normalise(act: str, target: str) -> str:
    """What the target really is. Raises ValueError if that cannot be told."""
    if not target.strip() or "\0" in target or len(target) > _LONGEST:
        raise ValueError("it is blank, holds a NUL or is longer than 128 KB")
    if act in _FILES:
        return os.path.realpath(os.path.expanduser(target))
    return _host(target.strip()) if act == "net" else target.strip()


def pattern(act: str, text: str, *, deny: bool) -> str:
    """A rule's pattern as it is kept, so that it means the same in another folder and process."""
    if act == "net":
        return _net_pattern(text.strip())
    if act not in _FILES or text.startswith("*"):
        return text
    # An allow is tied to where its links lead today, or swapping one would widen it.
    path = os.path.abspath(os.path.expanduser(text))
    return path if deny else _through_links(path)


def denies(act: str, rule: str, target: str, real: str) -> bool:
    """Whether a deny of `rule` covers `target`, whose normal form is `real`."""
    if act in _FILES:
        paths = (real, os.path.abspath(os.path.expanduser(target)))
        return any(_under(_fold(r), _fold(path)) for r in (rule, _through_links(rule)) for path in paths)
    if act == "exec":
        rules = (rule, _resolve_program(rule))
        spellings = [real, *(form for command in _commands(real) for form in _spellings(command))]
        return any(_runs(r, spelling) for r in rules for spelling in spellings)
    return allows(act, rule, real)


def allows(act: str, rule: str, real: str) -> bool:
    """Whether an allow of `rule` covers the normalised target."""
    if act in _FILES:
        return _under(rule, real)
    if act == "exec":
        # `git *` is no consent to `git log; rm -r ~`.
        return rule == real or all(
            _runs(_resolve_program(rule), _resolve_program(c)) for c in _commands(real)
        )
    return _reaches(rule, real) if act == "net" else _glob(rule, real)


def _glob(rule: str, text: str) -> bool:
    """Only `*` and `?` are special: `app/[id]` is a folder that people really have."""
    return fnmatchcase(text, rule.replace("[", "[[]"))


def _under(rule: str, path: str) -> bool:
    """A folder covers what is in it, and `**` stands for any number of folders, none included."""
    before, gap, after = rule.partition("/**/")
    if gap:
        return _under(f"{before}/{after}", path) or _under(f"{before}/*/{after}", path)
    folder = rule.removesuffix("/**").removesuffix("/")
    return _glob(folder, path) or _glob(folder + "/*", path)


def _through_links(rule: str) -> str:
    found = _LITERAL_FOLDERS.match(rule)
    if not found or not found[1]:
        return rule
    return os.path.realpath(found[1]).rstrip("/") + rule[len(found[1]) :] or "/"


def _commands(line: str) -> list[str]:
    return [" ".join(part.split()) for part in _SHELL_OPERATORS.split(line) if part.strip()] or [line]


def _resolve_program(command: str) -> str:
    program, space, arguments = command.partition(" ")
    if "/" not in program or program.startswith("*"):
        return command
    return _through_links(os.path.join(os.getcwd(), os.path.expanduser(program))) + space + arguments


def _spellings(command: str) -> list[str]:
    import shutil

    program, space, arguments = re.sub(r"""['"\\]""", "", command).partition(" ")
    real = os.path.realpath(shutil.which(program) or program)
    names = (program, os.path.basename(program), real, os.path.basename(real))
    return [command, *(name + space + arguments for name in names)]


def _runs(rule: str, command: str) -> bool:
    """`rm` and `rm *` both cover the program with any arguments, or with none."""
    return _glob(rule.removesuffix(" *"), command) or _glob(rule.removesuffix(" *") + " *", command)


def _host(target: str) -> str:
    with contextlib.suppress(ValueError):
        return _address(target)
    # Clients disagree on where the host ends when there is a backslash or a space in it.
    parts = urlsplit(target if re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", target) else "//" + target)
    host = "" if re.search(r"[\\\s]", parts.netloc) else parts.hostname or ""
    if ":" in host:
        return _address(host)
    host = host.encode("idna").decode().lower().removesuffix(".")
    if not _HOST.fullmatch(host):
        raise ValueError("it is not a URL, a host name or an address")
    with contextlib.suppress(OSError):
        return socket.inet_ntoa(socket.inet_aton(host))  # 0x7f.1 and 2130706433 both reach 127.0.0.1.
    return host


def _address(text: str) -> str:
    address = ipaddress.ip_address(text)
    return str(getattr(address, "ipv4_mapped", None) or address).partition("%")[0]


def _net_pattern(text: str) -> str:
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_network(text, strict=False))
    with contextlib.suppress(UnicodeError):
        domain = text.encode("idna").decode().lower().removesuffix(".")
        if _DOMAIN_PATTERN.fullmatch(domain):
            return domain
    raise ValueError(
        f"{text!r} is no net rule; give a domain, a glob or a CIDR, with no scheme, port or path"
    )


def _reaches(rule: str, host: str) -> bool:
    if "/" not in rule:
        return _glob(rule, host) or _glob("*." + rule, host)
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(rule)
    except ValueError:
        return False
