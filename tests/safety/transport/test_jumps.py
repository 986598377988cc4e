import asyncio
import glob
import os
import signal
import subprocess
import sys

import pytest

from killswitch.transport import Unreachable
from tests.fleet import wait_until


def masters():
    """The pids of the shared `ssh` connections. The sandbox hides other people's processes."""
    return subprocess.run(["pgrep", "-f", "ControlMaster=yes"], capture_output=True).stdout.split()


@pytest.fixture(scope="module")
def sixty(module_fleet):
    """One sshd on 60 addresses: its own limit is lifted, so only the bastion's counts."""
    everywhere = {"ListenAddress": "0.0.0.0:2260", "MaxStartups": "100"}
    module_fleet.server("sixty", port=2260, sshd=everywhere)
    with module_fleet.known_hosts.open("a") as known:
        known.write(f"[127.60.0.*]:2260 {module_fleet.host_key.with_suffix('.pub').read_text()}")
    return [f"127.60.0.{number}" for number in range(1, 61)]


async def test_sixty_servers_share_one_login_to_a_default_bastion(client, boot, sixty):
    bastion, connector = boot(), client.connector(60)
    entries = [client.entry(address, port=2260, jump=(bastion.address,)) for address in sixty]
    shells = await asyncio.gather(*(connector.open(entry, 60) for entry in entries))
    reached = await asyncio.gather(*(client.finish(shell, "echo $SSH_CONNECTION") for shell in shells))
    assert [line.split()[2] for line in reached] == sixty
    assert client.logins(bastion) == 1
    connector.close()
    await client.until(lambda: not masters() and not bastion.pids("^sshd.*: root"))


@pytest.mark.parametrize(
    "setting",
    [
        "ProxyJump ssh://ops@gate:22",
        "ProxyCommand ssh -q -W %h:%p ops@gate",
        "ProxyCommand=ssh ops@gate -W [%h]:%p",
    ],
)
async def test_ssh_config_names_the_bastion(client, server, boot, setting):
    bastion = boot()
    client.configure(f"Host {server.address}\n{setting}\nHost gate\nHostName {bastion.address}")
    assert await client.run(server) == "root"
    assert "Accepted publickey for ops" in bastion.log.read_text()


async def test_a_chain_passes_through_each_hop(client, server, boot):
    inner = boot(sshd={"PermitOpen": f"{server.address}:22"})
    outer = boot(sshd={"PermitOpen": f"{inner.address}:22"})
    assert await client.run(server, jump=(f"{outer.address},{inner.address}",)) == "root"
    client.configure(f"Host {inner.address}\nProxyJump {outer.address}")
    assert await client.run(server, jump=(inner.address,)) == "root"
    assert (client.logins(outer), client.logins(inner)) == (2, 2)


async def test_the_inventory_overrides_the_configured_proxy(client, server, boot):
    client.configure(f"Host {server.address}\nProxyCommand false")
    assert await client.run(server, jump=(boot().address,)) == "root"
    assert await client.run(server, jump=("none",)) == "root"


async def test_a_bastion_borrows_the_servers_user_key_and_known_hosts(client, server, boot):
    bastion = boot()
    client.config.write_text("")
    files = {"identity_file": str(client.fleet.key), "known_hosts": str(client.fleet.known_hosts)}
    assert await client.run(server, jump=(bastion.address,), user="ops", **files) == "ops"
    client.config.write_text("User trader")
    assert await client.run(server, jump=(bastion.address,), user="ops", **files) == "ops"
    log = bastion.log.read_text()
    assert log.index("publickey for ops") < log.index("publickey for trader")


async def test_a_jump_may_name_a_server_of_the_inventory(client, server, boot):
    bastion = boot(port=2200)
    connector = client.connector(known=[client.entry(bastion, name="gate", port=2200, user="guest")])
    assert (
        await client.finish(await connector.open(client.entry(server, jump=("gate",)), 30), "id -un")
        == "root"
    )
    assert "publickey for guest" in bastion.log.read_text()


async def test_the_bastions_key_is_checked_whatever_ssh_config_says(client, server, boot):
    bastion = boot()
    client.configure(f"StrictHostKeyChecking no\nHost {bastion.address}\nUserKnownHostsFile /dev/null")
    failure = await client.failure(server, jump=(bastion.address,))
    assert f"the host key of bastion {bastion.address}:22 is unknown" in failure
    assert client.logins(bastion) == 0


@pytest.mark.parametrize("fault", ["black_hole", "silence"])
async def test_a_dead_first_bastion_does_not_use_up_the_deadline(client, server, boot, fault):
    dead, good = boot(), boot()
    with getattr(dead, fault)():
        assert await client.run(server, jump=(dead.address, good.address), timeout=600) == "root"


async def test_a_bastion_that_cannot_reach_the_server_gives_way_to_the_next(client, server, boot):
    closed, good = boot(sshd={"AllowTcpForwarding": "no"}), boot()
    assert await client.run(server, jump=(closed.address, good.address)) == "root"
    failure = await client.failure(server, jump=(closed.address, "127.9.9.9"))
    assert f"cannot connect to {server.address}:22 via {closed.address}; check" in failure
    assert "cannot connect to bastion 127.9.9.9:22: connection refused" in failure


async def test_a_bastion_that_has_frozen_gives_way_to_the_next(client, server, boot):
    frozen, good, connector = boot(), boot(), client.connector()
    await connector.open(client.entry(server, jump=(frozen.address,)), 30)
    with frozen.silence():
        shell = await connector.open(client.entry(server, jump=(frozen.address, good.address)), 600)
    assert await client.finish(shell, "sleep 0.1; id -un") == "root"


async def test_a_silent_bastion_is_the_one_blamed(client, server, boot):
    bastion = boot()
    with bastion.silence():
        failure = await client.failure(server, jump=(bastion.address,), timeout=0.2)
        assert failure == f"no answer from bastion {bastion.address}:22 within 0.2s"
        await client.until(lambda: not masters())


async def test_a_lost_bastion_is_reconnected(client, server, boot):
    bastion, connector = boot(), client.connector()
    entry = client.entry(server, jump=(bastion.address,))
    shell = await connector.open(entry, 30)
    bastion.cut_connections()
    assert await shell.read() == b""
    assert await client.finish(await connector.open(entry, 30), "id -un") == "root"


async def test_a_bastion_that_refuses_us_is_asked_once_and_later_again(client, server, boot, monkeypatch):
    monkeypatch.setattr("killswitch.transport.connector.REMEMBER_FAILURE", 0.3)
    bastion, connector = boot(), client.connector()
    authorized = bastion.read("/etc/ssh/authorized_keys")
    bastion.write("/etc/ssh/authorized_keys", "")
    entry = client.entry(server, jump=(bastion.address,))
    failures = await asyncio.gather(*(connector.open(entry, 30) for _ in range(8)), return_exceptions=True)
    assert all(f"bastion {bastion.address}:22 refused the login" in str(failure) for failure in failures)
    await client.until(lambda: "authenticating user" in bastion.log.read_text())
    assert bastion.log.read_text().count("authenticating user") == 1
    bastion.write("/etc/ssh/authorized_keys", authorized)
    await asyncio.sleep(0.35)
    assert await client.finish(await connector.open(entry, 30), "id -un") == "root"


async def test_a_jump_that_makes_no_sense_is_explained(client, server):
    assert "write it as [user@]host[:port]" in await client.failure(server, jump=("a:b:c",))
    client.configure("ProxyJump gate")
    with pytest.raises(Unreachable, match="the jump to gate goes round in a loop"):
        await client.open(server)


@pytest.mark.parametrize("transport", ["ssh"])
async def test_a_service_account_without_a_shell_can_jump(client, server, monkeypatch):
    monkeypatch.setenv("SHELL", "/usr/sbin/nologin")
    assert await client.run(server, jump=(server.address,)) == "root"


@pytest.mark.parametrize("transport", ["ssh"])
def test_a_killed_controller_leaves_no_bastion_connection(client, server):
    program = f"""
import asyncio
from killswitch.inventory import Inventory, Server
from killswitch.transport import Connector

async def main():
    server = Server(name="s", address="{server.address}", jump=("{server.address}",))
    await Connector(Inventory(name="t"), 1).open(server, 60)
    print(flush=True)
    await asyncio.sleep(60)

asyncio.run(main())
"""
    wait_until(lambda: not masters(), "earlier connections to end")
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as controller:
        controller.stdout.readline()
        with open(f"/proc/{int(masters()[0])}/cmdline") as command:
            (folder,) = (word for word in command.read().split("\0") if word.startswith("/tmp/killswitch-"))
        assert os.stat(folder).st_mode & 0o777 == 0o700
        controller.send_signal(signal.SIGKILL)
    wait_until(lambda: not masters() and not glob.glob(folder), "the connection and its folder to go")
