"""The reader of ssh_config, judged by `ssh -G`."""

import subprocess

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from killswitch.transport.sshconfig import LocalUser, SshConfig, Unsure
from tests.fleet import needs

pytestmark = needs("ssh")

ACCOUNT = LocalUser.current()
COMPARED = {"hostname": None, "user": ACCOUNT.name, "port": "22", "proxyjump": None, "proxycommand": None}
COMPARED |= {"hostkeyalias": None, "certificatefile": None}


def ours(path, alias):
    options = SshConfig(ACCOUNT, str(path)).lookup(alias, {})
    found = {key: options.get(key, (default,)) for key, default in COMPARED.items()}
    return {key: values for key, values in found.items() if values not in ((None,), ("none",))}


def theirs(path, alias):
    found = {}
    for line in subprocess.check_output(["ssh", "-F", path, "-GT", alias], text=True).splitlines():
        key, _, value = line.partition(" ")
        if key in COMPARED:
            found[key] = (*found.get(key, ()), value)
    return found


patterns = st.sampled_from(["a", "b1", "A", "*", "b?", "!b1", "*.lan", "a.lan", "[a]"])
criteria = st.sampled_from(
    [
        *("all", "final all", "host a,b?", "!host a", "host *.LAN", "originalhost a user ops"),
        *("final host a.lan", "user root", "canonical host a", f"localuser {ACCOUNT.name}", "!localuser x"),
    ]
)
lines = st.one_of(
    st.lists(patterns, min_size=1, max_size=3).map(lambda names: "Host " + " ".join(names)),
    criteria.map("Match {}".format),
    st.sampled_from(
        [
            *(
                "HostName %h.lan",
                "hostname=B1",
                "User ops # not root",
                "\tUSER = 'x'\r",
                "Port 23",
                'Port "24"',
            ),
            *("ProxyJump u@j:1", "ProxyJump none", "ProxyCommand nc %h  '%p' # kept", "ProxyCommand none"),
            *("HostKeyAlias k#1", 'CertificateFile "a b"', "CertificateFile c", "", "  # Host a"),
        ]
    ),
)
files = st.lists(lines, max_size=7)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(before=files, included=files, after=files, alias=st.sampled_from(["a", "b1", "A", "a.lan"]))
@example(before=["ProxyCommand none"], included=[], after=["ProxyJump j"], alias="a")
@example(before=["ProxyJump j"], included=[], after=["ProxyCommand nc %h %p"], alias="a")
@example(
    before=["HostName %h.lan", "Match final host a.lan"],
    included=["User x"],
    after=["Host a.lan", "Port 2"],
    alias="a",
)
@example(before=["CertificateFile c", "Match all"], included=["CertificateFile d"], after=[], alias="a")
def test_it_agrees_with_openssh(tmp_path, before, included, after, alias):
    (tmp_path / "1.conf").write_text("\n".join(included))
    (tmp_path / "config").write_text(
        "\n".join([*before, f"Include {tmp_path}/*.conf {tmp_path}/none", *after])
    )
    try:
        found = ours(tmp_path / "config", alias)
    except Unsure:
        assert "ProxyJump none" in [*before, *included, *after]
    else:
        assert found == theirs(tmp_path / "config", alias)


@pytest.mark.parametrize(
    "text",
    [
        "Match exec true",
        "Match tagged x",
        "HostName %x",
        'User "open',
        r"User a\ b",
        "User",
        "User # nobody",
        "\ufeffUser ops",
        "Include %h.conf",
        "Include {path}",
        "CanonicalizeHostname always",
        "ProxyJump none\nProxyCommand nc %h %p",
    ],
)
def test_what_it_cannot_be_sure_of_is_left_to_ssh(tmp_path, text):
    path = tmp_path / "config"
    path.write_text(text.format(path=path))
    with pytest.raises(Unsure):
        ours(path, "a")


def test_a_file_that_others_can_write_is_left_to_ssh(tmp_path):
    path = tmp_path / "config"
    path.write_text("User ops")
    assert ours(path, "a")["user"] == ("ops",)
    path.chmod(0o666)
    with pytest.raises(Unsure, match="written by others"):
        ours(path, "a")


def test_a_doubt_about_one_host_does_not_touch_another(tmp_path):
    path = tmp_path / "config"
    path.write_text("Match host odd exec true\nUser x\nHost *\nUser ops")
    assert ours(path, "plain")["user"] == ("ops",)


def test_a_relative_include_starts_in_the_ssh_folder(tmp_path):
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/config").write_text("Include more ~/other")
    (tmp_path / ".ssh/more").write_text("User ops")
    (tmp_path / "other").write_text("Port 23")
    options = SshConfig(LocalUser("me", str(tmp_path)), None).lookup("a", {"port": ("24",)})
    assert (options["user"], options["port"]) == (("ops",), ("24",))
    assert "user" not in SshConfig(LocalUser("me", str(tmp_path / "homeless")), None).lookup("a", {})
