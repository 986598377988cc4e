"""Ansible inventories, through `ansible-inventory` and through the built-in reader."""

import shutil
from pathlib import Path

import pytest

from killswitch.init import ansible
from killswitch.init.draft import Draft
from killswitch.inventory import Inventory, InventoryError, Server
from killswitch.inventory.validating import validate
from tests.fleet import needs

SAMPLES = Path(__file__).with_name("samples")
BOT = {
    "user": "trader",
    "identity_file": "/keys/bots",
    "sudo": True,
    "jump": "ops@bastion.example.com",
    "groups": ["bots", "london"],
}
SERVERS = {
    "localhost": {"local": True, "user": "ops"},
    "bot01.example.com": BOT,
    "bot02.example.com": {**BOT, "user": "second"},
    "bot03.example.com": BOT,
    "edge": {
        **BOT,
        "address": "10.0.0.9",
        "port": "2200",
        "user": "deploy",
        "groups": ["bots", "brokers", "london"],
    },
    "broker": {"port": "2022", "user": "ops", "identity_file": "~/.ssh/broker", "groups": ["brokers"]},
    "2001:db8::1": {"port": "2201", "user": "ops", "groups": ["brokers"]},
}
built_in = pytest.mark.usefixtures("without_ansible")


@pytest.fixture
def read(tmp_path):
    def read(text, name="hosts"):
        (tmp_path / name).write_text(text)
        return ansible.read(tmp_path / name)

    return read


@needs("ansible-inventory")
@pytest.mark.parametrize("sample", ["hosts.ini", "hosts.yml"])
def test_ansible_reads_the_samples(sample):
    assert ansible.read(SAMPLES / sample) == (SERVERS, [], "ansible-inventory")


@built_in
@pytest.mark.parametrize("sample", ["hosts.ini", "hosts.yml", "."])
def test_the_built_in_reader_agrees(sample):
    assert ansible.read(SAMPLES / sample) == (SERVERS, [], "built-in")


@pytest.mark.parametrize("sample", ["hosts.ini", "hosts.yml"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, sample, encoding):
    shutil.copytree(SAMPLES, tmp_path / "copy")
    (path := tmp_path / "copy/hosts").write_text((SAMPLES / sample).read_text(), encoding, newline="\r\n")
    assert ansible.read(path)[:2] == (SERVERS, [])


@needs("ansible-inventory")
def test_a_script_is_run_by_ansible_without_the_pin(tmp_path, monkeypatch):
    monkeypatch.setenv("KILLSWITCH_PIN", "123456")
    answer = '{\\"g\\": [\\"pin-${KILLSWITCH_PIN-unset}\\"], \\"_meta\\": {\\"hostvars\\": {}}}'
    (script := tmp_path / "cloud").write_text(f'#!/bin/sh\necho "{answer}"\n')
    script.chmod(0o755)
    assert ansible.read(script).servers == {"pin-unset": {"groups": ["g"]}}


@needs("ansible-inventory")
def test_when_ansible_fails_the_rest_is_read_and_the_gap_is_named(tmp_path, read):
    (tmp_path / "group_vars").mkdir()
    (tmp_path / "group_vars/all").write_text("$ANSIBLE_VAULT;1.1;AES256\n3030\n")
    imported = read("[web]\nweb\nweb1\n")
    assert (list(imported.servers), imported.reader) == (["web", "web1"], "built-in")
    for note, words in zip(
        imported.left_out, ("encrypted", "ansible-inventory failed", "same name"), strict=True
    ):
        assert words in note


@built_in
def test_groups_of_one_depth_override_by_priority_and_then_by_name(read):
    text = "[b]\nh\n[a]\nh\n[b:vars]\nansible_user=b\n[a:vars]\nansible_user=a\n"
    assert read(text).servers["h"]["user"] == "b"
    assert read(text + "ansible_group_priority=2\n").servers["h"]["user"] == "a"


@built_in
@pytest.mark.parametrize(
    ("line", "kept", "words"),
    [
        ("h ansible_password=hunter2", True, "h: ansible_password"),
        ("h ansible_host='{{ lookup(hunter2) }}'", True, "a template"),
        ("h ansible_user=-oProxyCommand=x", True, "not a valid `user`"),
        ("h ansible_port=99999", True, "not a valid `port`"),
        ("h ANSIBLE_HOST=x", True, "lower case"),
        ("h ansible_ssh_common_args='-o ProxyCommand=\"nc hunter2\"'", True, "proxycommand in"),
        ("h ansible_ssh_extra_args=-oUserKnownHostsFile=/dev/null", True, "userknownhostsfile in"),
        ("h ansible_become=true ansible_become_method=su", True, "is not sudo"),
        ("h[1:3] ansible_connection=winrm", False, "h[1:3]: the whole host, since its connection is winrm"),
        ("switch ansible_connection=local", False, "another machine's"),
        ("'$(reboot)'", False, "not a host name"),
    ],
)
def test_what_cannot_be_carried_over_is_named(read, line, kept, words):
    imported = read(f"other\n{line}\n")
    assert imported.servers == {"other": {}, **({"h": {}} if kept else {})}
    assert [words in note for note in imported.left_out] == [True]
    assert "hunter2" not in str(imported)


@built_in
def test_what_ansible_would_drop_from_yaml_is_named(read):
    hosts = "{h: {ansible_user: !vault x, ansible_port: !unsafe 23}}"
    text = f"g: {{hosts: lost}}\ng: {{host: typo, hosts: {hosts}}}\n"
    imported = read(text, "hosts.yaml")
    assert imported.servers == {"h": {"port": "23", "groups": ["g"]}}
    for note, words in zip(imported.left_out, ("lines 1 and 2", "g.host:", "a vault"), strict=True):
        assert words in note


@built_in
@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("[web servers]\n", 1, "not a heading"),
        ("[web:var]\n", 1, "cannot end in :var"),
        ("a\nb ansible_password= hunter2\n", 2, "not a host line"),
        ("a x='hunter2\n", 1, "never closed"),
        ("a\n[all:vars]\nhunter2\n", 3, "not a variable"),
        ("[a:children]\ntypo\n", 2, "never defined"),
        ("h\n[typo:vars]\n", 2, "never defined"),
        ("[a:children]\nb\n[b:children]\na\n", 0, "contains itself"),
        ("h[1:99999]\n", 1, "more than 20,000"),
        ("# nothing\n", 0, "names no host"),
        ("h ansible_connection=winrm\n", 0, "no host that SSH reaches"),
        ("#!/bin/sh\n", 0, "install ansible-core"),
        ("plugin: aws_ec2\n", 0, "install ansible-core"),
        ("all:\n\thosts: a\n", 2, "a tab indents"),
        ("all: {hosts: {007: }}\n", 0, "put quotes"),
        ("---\n- hosts: all\n", 0, "not a mapping"),
    ],
)
def test_a_broken_inventory_is_refused_with_its_cause(read, text, line, words):
    with pytest.raises(InventoryError) as caught:
        read(text)
    (problem,) = caught.value.problems
    assert (problem.line, words in problem.message, "hunter2" in problem.message) == (line, True, False)


def test_the_written_inventory_holds_exactly_the_imported_servers():
    awkward = {
        "null": {"groups": ["yes", "a, b", "{x}", "0700"]},
        "10.0.0.9": {},
        "10.0.0.10": {},
        "::1": {},
        "::2": {},
    }
    servers = {name: {**entry, "user": "ops"} for name, entry in (SERVERS | awkward).items()}
    text = Draft(name="# {odd}: 'name'", servers=servers, left_out=("x\npin_hash: y",)).text()
    inventory = validate(text.encode(), Path("/k.yaml"))
    assert ("\nssh: {user: ops}\n" in text, inventory.name) == (True, "# {odd}: 'name'")
    assert {
        name: (one.address, one.port, one.user, one.sudo, one.groups)
        for name, one in inventory.servers.items()
    } == {
        name: (
            one.get("address", name),
            int(one.get("port", 0)) or None,
            "ops",
            "sudo" in one,
            (*one.get("groups", ()),),
        )
        for name, one in servers.items()
    }


@built_in
def test_hosts_are_known_by_name_or_by_address_and_port():
    servers = [
        Server(name="BOT01.example.com", address="elsewhere"),
        Server(name="two", address="bot02.example.com"),
        Server(name="renamed", address="10.0.0.9", port=2200),
        Server(name="wrong-port", address="broker"),
        Server(name="desk", address="desk", local=True),
    ]
    inventory = Inventory(name="x", servers={server.name: server for server in servers})
    unknown = ["bot03.example.com", "broker", "2001:db8::1"]
    assert ansible.unknown_hosts(SAMPLES / "hosts.ini", inventory) == (unknown, [])
