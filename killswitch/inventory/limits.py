"""How large an inventory may be, counted after ranges and aliases expand."""

BYTES = 10_000_000
SERVERS = 20_000
STEPS = 500_000
DEPTH = 50

TOO_LARGE = f"the YAML is over {BYTES // 1_000_000} MB, counting what aliases repeat; use groups and ranges"
TOO_MANY_SERVERS = f"there are more than {SERVERS:,} servers; split the fleet into several inventories"
TOO_MANY_STEPS = f"a full stop would take more than {STEPS:,} steps; split the fleet into several inventories"
TOO_MANY_MEMBERS = f"the groups have more than {STEPS:,} members in all; use fewer groups"
TOO_DEEP = f"the YAML nests more than {DEPTH} deep, counting aliases; flatten it"


class Refused(Exception):
    """Reading on would be pointless or slow. It is no ValueError, so that no validator collects it."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(line, message)
        self.line, self.message = line, message
