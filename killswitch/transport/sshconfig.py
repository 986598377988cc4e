"""ssh_config, read once for all servers.

asyncssh's reader takes ordinary files differently from OpenSSH, and `ssh -G` costs a process per
server. This one reads what it is sure of and raises `Unsure` at the rest, so that `ssh` is asked.
"""

import functools
import glob
import os
import pwd
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

Options = dict[str, tuple[str, ...]]

SYSTEM_CONFIG = "/etc/ssh/ssh_config"
_LINE = re.compile(r"(\w+)(?:\s*=\s*|\s+)(.+)")
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s"'])+|["']""")
_COMMANDS = {"proxycommand", "localcommand", "remotecommand", "knownhostscommand"}
_CUMULATIVE = {"identityfile", "certificatefile"}
_RIVALS = {"proxyjump": "proxycommand", "proxycommand": "proxyjump"}
_DEEPEST_INCLUDE = 16


def is_literal(pattern: str) -> bool:
    return not ("*" in pattern or "?" in pattern or pattern.startswith("!"))


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether some pattern matches, and no negated one does."""
    hits = [pattern for pattern in patterns if _compile(pattern.removeprefix("!")).fullmatch(name)]
    return bool(hits) and not any(pattern.startswith("!") for pattern in hits)


def algorithms(setting: str, preferred: Sequence[str], supported: Sequence[str]) -> list[str]:
    """The list that a setting such as `Ciphers +aes128-cbc` makes of ours."""
    patterns = setting.lstrip("+-^").split(",")
    named = [name for pattern in patterns for name in supported if matches(name, [pattern])]
    chosen = {
        "": preferred,
        "+": [*preferred, *named],
        "^": [*named, *preferred],
        "-": [name for name in preferred if name not in named],
    }.get(setting[:1], named)
    return list(dict.fromkeys(chosen))


@functools.lru_cache(maxsize=4096)
def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), re.DOTALL)


class Unsure(Exception):
    """Only `ssh` can say what this means."""


@dataclass(frozen=True)
class LocalUser:
    """The controller's user as OpenSSH sees it: through passwd, whatever HOME and USER say."""

    name: str
    home: str
    in_passwd: bool = True

    @classmethod
    def current(cls) -> "LocalUser":
        try:
            entry = pwd.getpwuid(os.getuid())
        except KeyError:  # As in many containers. `ssh` refuses to run there.
            return cls(os.environ.get("USER", "root"), os.environ.get("HOME", "/"), in_passwd=False)
        return cls(entry.pw_name, entry.pw_dir)

    def expand(self, path: str) -> str:
        return self.home + path[1:] if path.startswith("~/") else os.path.expanduser(path)


@dataclass
class _ConfigQuery:
    alias: str
    local_user: str
    options: Options
    final: bool = False

    @property
    def host(self) -> str:
        if self.final:
            return self.options["hostname"][0]
        return expand_tokens(self.options.get("hostname", ("%h",))[0], {"h": self.alias})

    def set(self, keyword: str, values: tuple[str, ...]) -> None:
        if keyword in _CUMULATIVE:
            self.options[keyword] = tuple(dict.fromkeys(self.options.get(keyword, ()) + values))
        elif keyword == "proxycommand" and self.options.get("proxyjump") == ("none",):
            raise Unsure("ProxyCommand after `ProxyJump none`")
        elif _RIVALS.get(keyword) not in self.options:
            self.options.setdefault(keyword, values)

    def meets(self, criteria: Sequence[str]) -> bool:
        """Judge a `Match` line."""
        words = iter(criteria)
        for word in words:
            if self._holds(word.lower().removeprefix("!"), words) == word.startswith("!"):
                return False
        return True

    def _holds(self, criterion: str, words: Iterator[str]) -> bool:
        if criterion in ("all", "final", "canonical"):
            return criterion == "all" or self.final
        patterns = next(words, "")
        if criterion in ("host", "originalhost"):
            name = self.host if criterion == "host" else self.alias
            return matches(name.lower(), patterns.lower().split(","))
        if criterion in ("user", "localuser"):
            return matches(self.options.get(criterion, (self.local_user,))[0], patterns.split(","))
        raise Unsure(f"Match {criterion}")


@dataclass
class _ConfigBlock:
    keyword: str
    condition: tuple[str, ...]
    entries: "list[tuple[str, tuple[str, ...]] | _ConfigFile]" = field(default_factory=list)


class _ConfigFile:
    """One file's blocks. `Host` lines without wildcards are indexed: a fleet may have one per server."""

    def __init__(self) -> None:
        self._blocks: list[_ConfigBlock] = []
        self._named: dict[str, list[int]] = {}
        self._general: list[int] = []

    def begin(self, keyword: str, condition: tuple[str, ...]) -> _ConfigBlock:
        if keyword == "host" and all(map(is_literal, condition)):
            for name in set(condition):
                self._named.setdefault(name, []).append(len(self._blocks))
            block = _ConfigBlock("match", ())
        else:
            self._general.append(len(self._blocks))
            block = _ConfigBlock(keyword, condition)
        self._blocks.append(block)
        return block

    def apply(self, query: _ConfigQuery) -> None:
        name = query.host if query.final else query.alias
        for index in sorted(self._general + self._named.get(name, [])):
            block = self._blocks[index]
            if matches(name, block.condition) if block.keyword == "host" else query.meets(block.condition):
                for entry in block.entries:
                    if isinstance(entry, _ConfigFile):
                        entry.apply(query)
                    else:
                        query.set(*entry)


class SshConfig:
    """The user's file and then the system's, or `only` that file, as with `ssh -F`."""

    def __init__(self, account: LocalUser, only: str | None) -> None:
        self.account = account
        self._files: list[_ConfigFile] = []
        self._wants_final = False
        self._doubt = ""
        folder = account.expand("~/.ssh")
        try:
            self._files.append(self._read(only or os.path.join(folder, "config"), folder, needed=bool(only)))
            if not only:
                self._files.append(self._read(SYSTEM_CONFIG, os.path.dirname(SYSTEM_CONFIG)))
        except Unsure as doubt:
            self._doubt = str(doubt)

    def lookup(self, alias: str, given: Options) -> Options:
        """Every setting for `ssh alias`, with lower-case keywords. What is `given` wins."""
        if self._doubt:
            raise Unsure(self._doubt)
        query = _ConfigQuery(alias, self.account.name, dict(given))
        for file in self._files:
            file.apply(query)
        if query.options.get("canonicalizehostname", ("no",))[0].lower() not in ("no", "false"):
            raise Unsure("CanonicalizeHostname")
        query.options["hostname"] = (query.host.lower(),)
        query.final = True
        for file in self._files if self._wants_final else ():
            file.apply(query)
        return query.options

    def _read(self, path: str, folder: str, depth: int = 0, *, needed: bool = False) -> _ConfigFile:
        file = _ConfigFile()
        block = file.begin("match", ())
        for number, line in enumerate(_lines(path, needed), 1):
            if not line or line.startswith("#"):
                continue
            keyword, values = _split(line, f"{path} line {number}")
            if keyword in ("host", "match"):
                self._wants_final |= keyword == "match" and "final" in map(str.lower, values)
                block = file.begin(keyword, values)
            elif keyword == "include":
                block.entries += self._include(values, folder, depth + 1)
            else:
                block.entries.append((keyword, values))
        return file

    def _include(self, patterns: Sequence[str], folder: str, depth: int) -> list[_ConfigFile]:
        if depth > _DEEPEST_INCLUDE or any("%" in pattern or "$" in pattern for pattern in patterns):
            raise Unsure(f"Include {' '.join(patterns)}")
        full = (os.path.join(glob.escape(folder), self.account.expand(pattern)) for pattern in patterns)
        return [self._read(path, folder, depth) for pattern in full for path in sorted(glob.glob(pattern))]


def expand_tokens(text: str, tokens: dict[str, str]) -> str:
    """Replace `%h` and its kind."""

    def value(found: re.Match[str]) -> str:
        if found[1] != "%" and found[1] not in tokens:
            raise Unsure(f"{found[0]} in {text}")
        return tokens.get(found[1], "%")

    return re.sub(r"%(.?)|\$\{", value, text)


def _lines(path: str, needed: bool) -> list[str]:
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            data = file.read()
    except OSError as error:
        if needed:
            raise Unsure(f"{path}: {error.strerror}") from None
        return []
    # Whoever can write the file can send the halt elsewhere. A user's own group, numbered as the user
    # is, does not count: Ubuntu's umask lets it write to every file.
    others = 0o002 if status.st_gid == status.st_uid else 0o022
    if data and (status.st_mode & others or status.st_uid not in (0, os.getuid())):
        raise Unsure(f"{path} can be written by others")
    return [os.fsdecode(line.strip()) for line in data.split(b"\n")]


def _split(line: str, place: str) -> tuple[str, tuple[str, ...]]:
    found = _LINE.fullmatch(line)
    if not found:
        raise Unsure(place)
    keyword, rest = found[1].lower(), found[2]
    if keyword in _COMMANDS:
        return keyword, (rest,)
    words = []
    for word in _WORD.findall(rest):
        if word.startswith("#"):
            break
        if word in "\"'" or "\\" in word:
            raise Unsure(place)
        words.append(shlex.split(word)[0] if '"' in word or "'" in word else word)
    if not words:
        raise Unsure(place)
    return keyword, tuple(words)
