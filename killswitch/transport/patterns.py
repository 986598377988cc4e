"""OpenSSH's patterns, which know `*`, `?` and a leading `!`, and no brackets."""

import functools
import re
from collections.abc import Iterable, Sequence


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
