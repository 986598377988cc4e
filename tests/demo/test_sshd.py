import asyncio
import os

import asyncssh
import pytest

from killswitch.demo.sshd import ADDRESS, EmbeddedServers


@pytest.fixture
async def sshd(tmp_path):
    async with EmbeddedServers(tmp_path) as servers:
        yield servers


def connect(sshd, port, key=None):
    keys = [key or sshd.identity_file]
    known = asyncssh.import_known_hosts(sshd.known_hosts.read_text())
    return asyncssh.connect(ADDRESS, port, username="x", client_keys=keys, known_hosts=known, config=None)


async def test_each_server_runs_commands_in_its_own_folder_and_environment(sshd, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        port = await sshd.start(tmp_path / name, {"PATH": os.defpath, "NAME": name})
        async with connect(sshd, port) as connection:
            done = await connection.run("sh -s", input="pwd; echo $NAME >&2; exit 7")

        assert (done.stdout, done.stderr, done.exit_status) == (f"{tmp_path / name}\n", f"{name}\n", 7)


async def test_only_its_own_key_logs_in(sshd, tmp_path):
    port = await sshd.start(tmp_path, {})

    with pytest.raises(asyncssh.PermissionDenied):
        await connect(sshd, port, asyncssh.generate_private_key("ssh-ed25519"))
    assert sshd.identity_file.stat().st_mode & 0o077 == 0


async def test_a_command_outlives_its_client_but_not_the_server(tmp_path):
    async with EmbeddedServers(tmp_path) as sshd:
        async with connect(sshd, await sshd.start(tmp_path, {"PATH": os.defpath})) as connection:
            script = "echo $$; cat; echo more; touch finished; sleep 600"
            pid = int(await (await connection.create_process(script)).stdout.readline())
        async with asyncio.timeout(60):
            while not (tmp_path / "finished").exists():
                await asyncio.sleep(0.02)
        assert os.path.exists(f"/proc/{pid}")

    assert not os.path.exists(f"/proc/{pid}")
