"""A TCP connection to a server. It needs no asyncssh, so it can be made while that is loading."""

import asyncio
import functools
import os
import socket
from typing import Any

from killswitch.threads import in_thread
from killswitch.transport import causes
from killswitch.transport.target import Target
from killswitch.transport.tasks import first
from killswitch.transport.turns import Turn

_FAMILIES = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}
_NEXT_ADDRESS_AFTER = 0.25


async def dial(target: Target, turn: Turn) -> socket.socket:
    turn.expect(f"the name {target.host} was not resolved", "check DNS")
    addresses = await _resolve(target)
    turn.expect(causes.no_answer(target))
    attempts = [functools.partial(_connect, target, family, address) for family, *_, address in addresses]
    return await first(attempts, _NEXT_ADDRESS_AFTER)


async def _resolve(target: Target) -> list[Any]:
    family = _FAMILIES.get(target.get("addressfamily").lower(), socket.AF_UNSPEC)
    lookup = functools.partial(
        socket.getaddrinfo, target.host.encode(), target.port, family, socket.SOCK_STREAM
    )
    try:
        return lookup(flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        try:
            return await in_thread(lookup)
        except OSError:
            raise causes.unknown_name(target) from None


async def _connect(target: Target, family: int, address: Any) -> socket.socket:
    try:
        connection = socket.socket(family, socket.SOCK_STREAM)
        try:
            connection.setblocking(False)
            await asyncio.get_running_loop().sock_connect(connection, address)
        except BaseException:
            connection.close()
            raise
    except OSError as error:
        raise causes.no_connection(target, os.strerror(error.errno or 0)) from None
    return connection
