"""Values that must not be shown, and that may come from the environment."""

import os
import re
from dataclasses import dataclass

REFERENCE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")


class MissingSecret(Exception):
    """A `${NAME}` has no value in the environment."""


@dataclass(frozen=True, slots=True, repr=False)
class Secret:
    """Text in which each `${NAME}` is read from the environment when it is needed, not before."""

    _template: str

    @property
    def names(self) -> frozenset[str]:
        """The variables that it reads."""
        return frozenset(REFERENCE.findall(self._template))

    def reveal(self) -> str:
        """The real value. An empty variable counts as missing: it would be an empty password."""
        if missing := sorted(name for name in self.names if not os.environ.get(name)):
            verb, them = ("are", "them") if missing[1:] else ("is", "it")
            raise MissingSecret(
                f"{' and '.join(missing)} {verb} not set; export {them} where killswitch runs"
            )
        return REFERENCE.sub(lambda found: os.environ[found[1]], self._template)

    def __repr__(self) -> str:
        return "<secret>"
