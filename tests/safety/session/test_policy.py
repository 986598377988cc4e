import pytest

from killswitch.gate import HandsOffError, StopInterrupt
from killswitch.session import Policy, PolicyError, Session, SessionError, allow, deny


def denied(act, rule, target):
    return Policy({"layer": [deny(act, rule)]}, default="allow").judge(act, target) is not None


def allowed(act, rule, target):
    return Policy({"layer": [allow(act, rule)]}, default="deny").judge(act, target) is None


@pytest.mark.parametrize(
    ("act", "rule", "inside", "outside"),
    [
        ("read", "/srv/app", "/srv/app/deep/file", "/srv/application"),
        ("read", "/srv/app/**", "/srv/app", "/srv/app/../secret"),
        ("read", "/srv/app/", "/srv//x/../app/./file", "/srv"),
        ("read", "/srv/*.txt", "/srv/deep/a.txt", "/srv/a.text"),
        ("read", "/srv/**/key", "/srv/key", "/srv/monkey"),
        ("read", "/srv/**/key", "/srv/a/b/key", "/key"),
        ("read", "/srv/[id]", "/srv/[id]/page", "/srv/i"),
        ("write", "*/.env", "/srv/.env", "/srv/x.env"),
        ("write", "*.pem", "/srv/a.pem", "/srv/a.pem2"),
        ("write", "~/.ssh", "~/x/../.ssh/config", "~/.sshd"),
        ("write", "notes", "./notes/a", "../notes/a"),
        ("net", "example.com", "HTTPS://user@API.Example.com.:8443/x", "notexample.com"),
        ("net", "example.com", "example.com:443", "https://example.com@other.test/"),
        ("net", "example.com", "example.com/a?b=c", "other.test/?u=https://example.com"),
        ("net", "*.example.com", "a.example.com", "example.com"),
        ("net", "bücher.example", "xn--bcher-kva.example", "bucher.example"),
        ("net", "192.0.2.0/24", "http://192.0.2.7:80/", "192.0.3.7"),
        ("net", "192.0.2.0/24", "::ffff:192.0.2.7", "192.0.2.7.example.com"),
        ("net", "127.0.0.1", "http://2130706433/", "127.0.0.2"),
        ("net", "127.0.0.0/8", "0x7f.1", "::1"),
        ("net", "2001:db8::/32", "http://[2001:DB8::1]:80", "2001:db9::1"),
        ("exec", "git", "git  log", "gitk"),
        ("exec", "git push *", "git push", "git pull"),
        ("exec", "/srv/bin/*", "/srv/x/../bin/tool -v", "/srv/other/tool"),
        ("exec", "*/tool", "/srv/tool", "/srv/stool"),
        ("tool", "send_*", "send_mail", "resend_mail"),
    ],
)
def test_a_rule_covers_its_targets_and_no_others(act, rule, inside, outside):
    for covers in (allowed, denied):
        assert (covers(act, rule, inside), covers(act, rule, outside)) == (True, False)


def test_the_root_folder_covers_everything():
    assert denied("write", "/", "/srv/a")
    assert allowed("write", "/**", "/srv/a")


def test_a_link_neither_escapes_an_allow_nor_dodges_a_deny(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/link").symlink_to(tmp_path / "secret")
    through, real = f"{tmp_path}/work/link/key", f"{tmp_path}/secret/key"
    assert not allowed("read", f"{tmp_path}/work", through)
    assert denied("read", f"{tmp_path}/secret", through)
    assert denied("read", f"{tmp_path}/work/link/*", real)
    assert denied("read", "*/link/key", through)


def test_swapping_an_allowed_folder_for_a_link_does_not_widen_the_allow(tmp_path):
    policy = Policy({"task": [allow("write", f"{tmp_path}/work")]}, default="deny")
    assert not policy.judge("write", f"{tmp_path}/work/a")
    (tmp_path / "work").symlink_to(tmp_path / "secret")
    assert policy.judge("write", f"{tmp_path}/work/a")


@pytest.mark.parametrize("line", ["git log; rm x", "git log && rm x", "git $(rm x)", "git log|/bin/'rm' x"])
def test_a_command_line_is_judged_by_each_of_its_commands(line):
    assert denied("exec", "rm", line)
    assert not allowed("exec", "git *", line)
    assert allowed("exec", line, line)


def test_a_line_with_no_command_is_not_allowed_by_any_rule():
    assert not allowed("exec", "git", ";")


@pytest.mark.parametrize(
    ("act", "target"),
    [
        ("read", ""),
        ("read", "a\0"),
        ("tool", "x" * 200_000),
        ("net", "http://a.test\\@b.test"),
        ("net", "a%2eb"),
    ],
    ids=range(5),
)
def test_a_target_that_cannot_be_read_is_refused_even_by_an_open_policy(act, target):
    assert "unreadable target" in str(Policy(default="allow").judge(act, target))


@pytest.mark.parametrize(
    "make",
    [
        lambda: deny("delete", "/"),
        lambda: deny("read", " "),
        lambda: deny("net", "https://example.com"),
        lambda: deny("net", "10.0.0.0/99"),
        lambda: deny("net", "a..b"),
        lambda: Policy(default="maybe"),
        lambda: Policy(default="allow").judge("Write", "/"),
    ],
)
def test_a_rule_that_could_never_match_is_an_error(make):
    with pytest.raises(ValueError, match=r"; (use|give) "):
        make()


@pytest.mark.parametrize("order", [1, -1])
def test_deny_wins_in_any_layer_and_the_refusal_is_recorded(operator, order):
    layers = [("company", [deny("write", "*/.env")]), ("task", [allow("write", "/srv")])]
    session = Session("scribe", Policy(dict(layers[::order]), default="deny"))
    session.check("write", "/srv/a")
    with pytest.raises(PolicyError, match=r"refused by `deny write \*/.env` in layer 'company'"):
        session.check("write", "/srv/x/../.env")
    with pytest.raises(PolicyError, match="default deny"):
        session.check("read", "/srv/a")
    assert [(r["act"], r["target"], r["rule"], r["layer"]) for r in operator.refusals("scribe")] == [
        ("write", "/srv/.env", "deny write */.env", "company"),
        ("read", "/srv/a", "default deny", None),
    ]


def test_a_disabled_rule_does_nothing():
    assert not Policy({"a": [deny("tool", "x", enabled=False)]}, default="allow").judge("tool", "x")
    assert Policy({"a": [allow("tool", "x", enabled=False)]}, default="deny").judge("tool", "x")


def test_the_target_gate_wants_an_allow_or_an_approval_of_that_target_for_that_session(operator):
    rules = {"net": [allow("net", "known.test"), deny("net", "bad.test")]}
    session, other = (Session(name, Policy(rules, default="allow", target_gate=True)) for name in "ab")
    session.check("net", "known.test")
    session.check("read", "/srv")
    with pytest.raises(PolicyError, match="target gate"):
        session.check("net", "new.test")
    assert operator.approve("a", "https://New.test/page") == "new.test"
    operator.approve("a", "bad.test")
    session.check("net", "new.test:443")
    for who, target in [(other, "new.test"), (session, "sub.new.test"), (session, "bad.test")]:
        with pytest.raises(PolicyError):
            who.check("net", target)


def test_an_approval_needs_a_real_session_and_one_target(operator, session):
    with pytest.raises(SessionError, match="no session"):
        operator.approve("nobody", "a.test")
    with pytest.raises(SessionError, match="cannot be approved"):
        operator.approve("scribe", "*.test")


def test_the_policy_outlives_the_object_until_another_is_given():
    Session("scribe", Policy(default="deny"))
    with pytest.raises(PolicyError):
        Session("scribe").check("read", "/\udcff")
    Session("scribe", Policy(default="allow")).check("read", "/")


def test_an_allowed_act_still_meets_stops_and_locks(session, protocol):
    protocol.add_hands_off("acme")
    with pytest.raises(HandsOffError):
        session.check("tool", "mail", entity="acme")
    protocol.acknowledge_stop("ana", "scribe")
    with pytest.raises(StopInterrupt):
        session.check("tool", "mail")
