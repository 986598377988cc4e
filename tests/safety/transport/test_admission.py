"""Queues and deadlines."""

import asyncio
import resource
import socket
import subprocess
import sys
import threading
import time

import pytest

from killswitch.transport import Unreachable, admission, connector
from killswitch.transport.admission import LoginQueue, LoginTurn, Slots, descriptor_budget


@pytest.fixture
def transport():
    return "asyncssh"


@pytest.fixture
def silent(server):
    """A port on which every loopback address accepts and says nothing."""
    with socket.create_server(("0.0.0.0", 0), backlog=1000) as listener:
        yield listener.getsockname()[1]


async def passes_the_silent(client, server, port, count):
    shared = client.connector(count)
    entries = [
        client.entry(f"127.70.{number // 250}.{number % 250 + 1}", port=port) for number in range(count)
    ]
    stuck = [asyncio.ensure_future(shared.open(entry, 600)) for entry in entries]
    await asyncio.sleep(0.05)  # The healthy one must come last in every queue.
    answer = await client.finish(await shared.open(client.entry(server), 600), "echo up")
    waiting = sum(not task.done() for task in stuck)
    shared.close()
    await asyncio.gather(*stuck, return_exceptions=True)
    return (answer, waiting) == ("up", count)


async def test_silent_servers_do_not_hold_up_a_healthy_one(client, server, silent):
    assert await passes_the_silent(client, server, silent, 300)


async def test_silent_servers_give_up_scarce_descriptors_without_failing(client, server, silent, monkeypatch):
    monkeypatch.setattr(connector, "descriptor_budget", lambda _: 4)
    monkeypatch.setattr(connector, "PATIENCE", 0.1)
    assert await passes_the_silent(client, server, silent, 10)


async def test_slow_name_lookups_do_not_hold_up_a_healthy_server(client, server, monkeypatch):
    release, lookup = threading.Event(), socket.getaddrinfo
    client.cleanup.callback(release.set)

    def slow(host, *arguments, flags=0):
        if host.startswith(b"slow") and not flags:
            release.wait()
        if host == b"healthy" and not flags:  # Its first address is dead.
            return lookup("127.9.9.9", *arguments) + lookup(server.address, *arguments)
        return lookup(host, *arguments, flags=socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", slow)
    client.configure(f"HostKeyAlias {server.address}")
    shared = client.connector(100)
    stuck = [asyncio.ensure_future(shared.open(client.entry(f"slow{n}"), 0.5)) for n in range(50)]
    await asyncio.sleep(0.05)
    assert await client.finish(await shared.open(client.entry("healthy"), 30), "echo up") == "up"
    failures = await asyncio.gather(*stuck, return_exceptions=True)
    assert str(failures[7]) == "the name slow7 was not resolved within 0.5s; check DNS"


async def test_the_deadline_starts_when_a_descriptor_is_free(client, server, monkeypatch):
    monkeypatch.setattr(connector, "descriptor_budget", lambda _: 1)
    shared = client.connector()
    holder = await shared.open(client.entry(server), 30)
    queued = asyncio.ensure_future(shared.open(client.entry(server), 30))
    await asyncio.sleep(0.2)
    assert not queued.done()
    freed = asyncio.get_running_loop().time()
    holder.close()
    assert (await queued).started >= freed


async def test_a_lasting_connector_does_not_wait_for_ever_for_descriptors(client, server, monkeypatch):
    monkeypatch.setattr(connector, "descriptor_budget", lambda _: 1)
    shared = client.connector(lasting=True)
    await shared.open(client.entry(server), 30)
    with pytest.raises(Unreachable, match="raise its hard limit"):
        await shared.open(client.entry(server), 0.1)


def test_more_shells_than_descriptors_all_get_their_turn():
    program = """
import asyncio, resource
from killswitch.inventory import Inventory, Server
from killswitch.transport import Connector

async def visit(connector, name):
    shell = await connector.open(Server(name=name, address=name, local=True), 60)
    await asyncio.sleep(0.02)
    shell.close()

async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (32, 64))
    connector = Connector(Inventory(name="t"), 50)
    print(len(await asyncio.gather(*(visit(connector, str(n)) for n in range(50)))))
    print(resource.getrlimit(resource.RLIMIT_NOFILE))

asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "50\n(64, 64)\n"


def test_the_soft_limit_rises_as_far_as_macos_lets_it(monkeypatch):
    limits = [256, resource.RLIM_INFINITY]

    def set_limits(_, wanted):
        if wanted[0] > 10_240:
            raise ValueError("not allowed")
        limits[:] = wanted

    monkeypatch.setattr(resource, "getrlimit", lambda _: tuple(limits))
    monkeypatch.setattr(resource, "setrlimit", set_limits)
    assert 10_000 < descriptor_budget(50_000) < 10_240
    assert limits == [10_240, resource.RLIM_INFINITY]


async def busy_login():
    await asyncio.sleep(0)
    time.sleep(0.4)
    await asyncio.sleep(0.01)
    return "in"


async def test_a_busy_controller_does_not_spend_the_servers_time(monkeypatch):
    turn = LoginTurn(LoginQueue(1), 0.3)
    first = turn.started
    assert await turn.run(busy_login()) == "in"
    assert turn.started >= first + 0.4
    monkeypatch.setattr(admission, "MOST_CREDIT", 0)
    with pytest.raises(Unreachable, match=r"within 0\.3s"):
        await LoginTurn(LoginQueue(1), 0.3).run(busy_login())


async def test_loading_asyncssh_does_not_spend_the_servers_time():
    queue = LoginQueue(1)
    queue.loading = True
    assert await LoginTurn(queue, 0.05).run(asyncio.sleep(0.2, "in")) == "in"


@pytest.mark.parametrize("served", [False, True])
async def test_a_waiter_that_gives_up_keeps_no_slot(served):
    slots = Slots(1)
    lease = await slots.take()
    quitter, patient = (asyncio.ensure_future(slots.take()) for _ in "ab")
    await asyncio.sleep(0)
    if served:
        lease.close()
    quitter.cancel()
    await asyncio.wait([quitter])
    lease.close()
    (await patient).close()
    assert slots.free == 1
