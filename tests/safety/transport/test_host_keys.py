import hmac
import subprocess

import pytest

from killswitch.transport.keys import KnownHosts, read_public


def public(key):
    return " ".join(key.with_name(key.name + ".pub").read_text().split()[:2])


@pytest.fixture
def known(client):
    def write(*lines, hashed=False):
        path = client.folder / 'known "hosts" 100%h'
        path.write_bytes("\n".join(lines).encode("latin-1") + b"\n")
        if hashed:
            subprocess.run(["ssh-keygen", "-Hf", path], check=True, capture_output=True)
        return str(path)

    return write


@pytest.fixture
def right(client):
    return public(client.fleet.host_key)


@pytest.fixture
def wrong(client):
    return public(client.keygen("wrong"))


@pytest.mark.parametrize("hashed", [False, True])
async def test_only_the_listed_key_of_the_listed_name_is_accepted(
    client, server, known, right, wrong, hashed
):
    before = client.logins(server)
    file = known(f"127.9.9.9 {right}", hashed=hashed)
    failure = await client.failure(server, known_hosts=file)
    assert f"is unknown; check its fingerprint and add it to {file} as {server.address}" in failure
    file = known(f"127.9.9.9 {right}", f"{server.address} {wrong}", hashed=hashed)
    failure = await client.failure(server, known_hosts=file)
    assert f"has changed; if that is expected, run `ssh-keygen -R {server.address} -f" in failure
    assert client.logins(server) == before
    file = known(f"127.9.9.9 {right}", f"other,{server.address} {right}", hashed=hashed)
    assert await client.run(server, known_hosts=file) == "root"


@pytest.mark.parametrize(
    "setting",
    [
        "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null",
        "StrictHostKeyChecking accept-new\nUserKnownHostsFile none",
    ],
)
async def test_ssh_config_cannot_turn_the_check_off(client, server, setting):
    client.configure(setting + "\nNoHostAuthenticationForLocalhost yes\nLogLevel QUIET")
    assert subprocess.run(["ssh", "-F", client.config, server.address, "true"]).returncode == 0
    assert "is unknown; ssh_config keeps no known hosts" in await client.failure(server)


async def test_damaged_lines_are_skipped(client, server, known, right):
    junk = ["", "# a b c", "half", "a ssh-ed25519 A", "|1|x ssh-rsa AAAA", "@odd * x y", "\xff\xfe b c"]
    file = known(*junk, f"  {server.address}\t{right} a comment\r")
    assert await client.run(server, known_hosts=file) == "root"


async def test_patterns_and_their_exceptions_are_honoured(client, server, known, right):
    assert await client.run(server, known_hosts=known(f"127.1.*.? {right}", f"127.* {right}")) == "root"
    assert "unknown" in await client.failure(server, known_hosts=known(f"*,!{server.address} {right}"))


async def test_a_revoked_key_fails_although_it_is_listed(client, server, known, right):
    file = known(f"{server.address} {right}", f"@revoked * {right}")
    assert "is revoked" in await client.failure(server, known_hosts=file)


async def test_an_alias_names_the_key(client, server, known, right):
    client.configure("HostKeyAlias Shared")
    assert await client.run(server, known_hosts=known(f"shared {right}")) == "root"
    assert "as shared" in await client.failure(server, known_hosts=known(f"{server.address} {right}"))


async def test_another_port_falls_back_to_the_bare_name_only_if_it_has_no_entry(
    client, boot, known, right, wrong
):
    server = boot(port=2222)
    assert await client.run(server, port=2222) == "root"
    assert await client.run(server, port=2222, known_hosts=known(f"{server.address} {right}")) == "root"
    file = known(f"{server.address} {right}", f"[{server.address}]:2222 {wrong}")
    assert "has changed" in await client.failure(server, port=2222, known_hosts=file)


@pytest.mark.parametrize("hashed", [False, True])
async def test_a_server_known_by_its_second_key_is_accepted(client, boot, known, wrong, hashed):
    second = client.keygen("second", kind="ecdsa")
    server = boot(share=[client.folder], sshd={"hostkey": second})
    file = known(f"other {wrong}", f"{server.address} {public(second)}", hashed=hashed)
    assert await client.run(server, known_hosts=file) == "root"


async def test_a_server_that_lacks_its_listed_type_of_key_fails(client, server, known):
    file = known(f"{server.address} {public(client.keygen('gone', kind='ecdsa'))}", hashed=True)
    assert "has changed" in await client.failure(server, known_hosts=file)


async def test_host_certificates_need_their_authority_and_their_name(client, boot, known, right):
    authority, key = client.keygen("authority"), client.keygen("host")
    client.sign(authority, key, "-h", "-n", "certified")
    server = boot(share=[client.folder], sshd={"HostKey": key, "HostCertificate": f"{key}-cert.pub"})
    trusted = f"@cert-authority * {public(authority)}"
    assert "host" in await client.failure(server, known_hosts=known(trusted))
    client.configure("HostKeyAlias certified")
    assert await client.run(server, known_hosts=known(trusted)) == "root"
    for lines in (
        [f"@cert-authority * {right}"],
        [f"@cert-authority elsewhere {public(authority)}"],
        [trusted, f"@revoked * {public(authority)}"],
        [trusted, f"@revoked * {public(key)}"],
    ):
        assert "the host " in await client.failure(server, known_hosts=known(*lines))
    assert client.logins(server) == 1


@pytest.mark.parametrize("transport", ["asyncssh"])
async def test_hashed_names_cost_one_hash_per_server(client, known, right, monkeypatch):
    names = [f"trade{number}" for number in range(300)]
    hosts = KnownHosts([known(*(f"{name} {right}" for name in names), hashed=True)])
    key, digest, hashes = read_public(f"{client.fleet.host_key}.pub"), hmac.digest, []
    monkeypatch.setattr(hmac, "digest", lambda *arguments: hashes.append(1) or digest(*arguments))
    assert all(hosts.trusts(name, key) for name in names * 2)
    assert len(hashes) == len(names)
