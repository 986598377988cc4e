"""What is refused, and what is said about it."""

import pickle

import pytest

from killswitch.inventory import InventoryError
from killswitch.inventory.errors import (
    MAX_BYTES,
    MAX_STEPS,
    TOO_DEEP,
    TOO_LARGE,
    TOO_MANY_MEMBERS,
    TOO_MANY_SERVERS,
    TOO_MANY_STEPS,
)

DAEMON = "daemons:\n  d: {servers: a, role: trading, %s}"


def test_every_error_comes_at_once_in_the_order_of_the_file(files):
    problems = files.problems("""\
        name: x
        servers:
          trade01: {port: 99999, usr: ops}
          trade01: {}
        daemons:
          bot:
            servers: [trade1]
            role: tradng
            systemd: bot.timer
          other: {role: agent, docker: x}
        timings: {}
        """)
    assert [(one.line, one.key) for one in problems] == [
        (3, "servers.trade01.port"),
        (3, "servers.trade01.usr"),
        (4, ""),
        (7, "daemons.bot.servers"),
        (8, "daemons.bot.role"),
        (9, "daemons.bot.systemd.unit"),
        (10, "daemons.other"),
        (11, "timings"),
    ]
    text = str(pickle.loads(pickle.dumps(InventoryError(problems))))
    assert (
        f"\n{files.path}:8: daemons.bot.role: 'tradng' is not a choice here; did you mean 'trading'?\n"
        in text
    )
    for remedy in (
        "mean 'user'?",
        "mean 'trade01'?",
        "mean 'timing'?",
        "lines 3 and 4",
        "`servers` is missing",
    ):
        assert remedy in text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("  c: {address: -oProxyCommand=x}", "not a host name"),
        ("  c: {address: 'h;reboot'}", "not a host name"),
        ("  c: {address: 'ops@h:22'}", "separate keys"),
        ("  c: {user: -oX}", "not a user name"),
        ("  c: {jump: -J}", "not a jump host"),
        ("  c: {jump: 'h:0'}", "not a jump host"),
        ("  c: {jump: 'x, y'}", "alternatives"),
        ("  -oX: {}", "not a host name"),
        ("  c d: {}", "add `address`"),
        ("  c: {local: 1}", "what `hostname` prints"),
        ("  c: {retired: false}", "any text retires"),
        ("  c: {dir: state}", "full path"),
        ("  c: {sudo: maybe}", "true or false"),
        ("  c: {lease: 0s}", "above zero"),
        ("  c: {fence: {run: x}}", "`verify` is missing"),
        ("  c: {identity_file: ~nobody-at-all/k}", "no known user"),
        ("  c: {groups: Both}", "spelt 'both' above"),
        ("  c: {groups: a}", "both a group and a server"),
        ("  c: {groups: all}", "'all' already"),
        ("  c:\n    groups: both, more", "[brackets]"),
        ("  c:\n    groups:\n      - x\n        - y", "line up their dashes"),
        ("  c: 10.0.0.1", "a mapping belongs here"),
        ("  c: {user:ops}", "a colon and a space"),
        ("  c: {user: x, User: y}", "given twice"),
        ("  c: {name: x}", "unknown key"),
        ("  all: {}", "every server"),
        ("  c[3:1]: {}", "is empty"),
        ("  c[01:3]: {}", "differ in width"),
        ("  c[1:2]: {address: h}", "same length"),
        ("  c[1:2]: {}\n  c2: {}", "lines 5 and 6"),
        (DAEMON % "grace: 1s", "no manager"),
        (DAEMON % "systemd: x, docker: y", "systemd and docker"),
        (DAEMON % "systemd: x, grace: 5", "5s or 5ms"),
        (DAEMON % "systemd: x, grace: -1s", "not a duration"),
        (DAEMON % "systemd: x, grace: 999d", "more than a year"),
        (DAEMON % "systemd: x, assets: []", "at least one"),
        (DAEMON % "systemd: x, assets: ", "no value"),
        (DAEMON % "systemd: x, assets: all", "leave `assets` out"),
        (DAEMON % "systemd: x, assets: BTC ETH", "write a list"),
        (DAEMON % "systemd: x, assets: BTC\u2013USD", "plain hyphen"),
        (DAEMON % "systemd: x, assets: [NULL]", "put quotes"),
        (DAEMON % "systemd: '*'", "the system's own units"),
        (DAEMON % "systemd: multi-user.target", "the system's own units"),
        (DAEMON % "systemd: system.slice", "the system's own units"),
        (DAEMON % "systemd: 'desk-*.target'", "name each target"),
        (DAEMON % "systemd: bot.socket", "the service that it starts"),
        (DAEMON % "systemd: bot@", "bot@* for every instance"),
        (DAEMON % "systemd: ../x", "not a unit name"),
        (DAEMON % "systemd: [x, y]", "not a list"),
        (DAEMON % "supervisor: all", "protected daemon"),
        (DAEMON % "supervisor: 'bots*'", "desk:*"),
        (DAEMON % "docker: {label: '=x'}", "not a label"),
        (DAEMON % "kubernetes: {context: c, selector: 'a;b'}", "not a label selector"),
        (DAEMON % "kubernetes: {context: c}", "names no workload"),
        (DAEMON % "docker: --all", "as an option"),
        (DAEMON % "docker: {project: p}", "names no container"),
        (DAEMON % "docker: {container: c, service: s}", "keep one"),
        (DAEMON % "kubernetes: {resources: job/x}", "`context` is missing"),
        (DAEMON % "kubernetes: {context: c, resources: pod/x}", "cannot be stopped"),
        (DAEMON % "kubernetes: {context: c, resources: x}", "deployment/bot"),
        (DAEMON % "process: {pidfile: /p}", "`match` is missing"),
        (DAEMON % "process: '.*'", "names no program"),
        (DAEMON % 'docker: "a\\0b"', "NUL"),
        (DAEMON % "docker: !env BOT", "the tag '!env'"),
        (DAEMON % "docker: *bot", "no anchor &bot"),
        (DAEMON % "docker: x, <<: y", "merges only mappings"),
        (DAEMON % "docker: {{ bot }}", "where a key belongs"),
        (DAEMON % "docker: [x", "not valid YAML"),
        ("daemons: {d: {servers: a, role: agent, assets: X, pm2: x}}", "role: trading"),
        ("daemons:\n  - d", "without dashes"),
        ("registries: {r: {table: t}}", "names no store"),
        ("registries: {r: {sqlite: /x, level: 2}}", "3 (agents) or 4 (all)"),
        ("registries: {r: {sqlite: /x, server: both}}", "is a group"),
        ("registries: {r: {sqlite: x, server: a}}", "full path"),
        ("registries: {r: {postgres: x, server: a}}", "connects to PostgreSQL itself"),
        ("registries: {r: {postgres: $DSN}}", '"${NAME}"'),
        ("registries: {r: {postgres: '${DSN:-x}'}}", '"${NAME}"'),
        ("registries: {r: {command: {revoke: x, verify: y}, where: z}}", "cannot be filtered"),
        ("alerts: {rules: [{match: {a: b}, halt: 2, only: bth}]}", "did you mean 'both'?"),
        ("env_files: [{servers: [], path: /x}]", "at least one"),
        ("version: 2\nnovelty: 1", "upgrade killswitch"),
        ('confirmation: "a\\nb"', "one line"),
        ("---\nname: other", "second YAML document"),
    ],
)
def test_a_mistake_is_refused_with_its_line_cause_and_remedy(files, text, words):
    problem = files.problem(text, fleet=True)
    assert words in problem.message
    assert "; " in problem.message
    assert 5 <= problem.line <= 5 + text.count("\n")


@pytest.mark.parametrize(
    "text",
    [
        "pin_hash: hunter2",
        "pin_hash:hunter2\nversion: 1",
        "registries: {r: {postgres:hunter2}}",
        "registries: {r: {postgres: 'hunter2${'}}",
        'registries: {r: {postgres: "hunter2}}',
    ],
)
def test_no_message_repeats_a_secret(files, text):
    assert "hunter2" not in str(InventoryError(files.problems(text, fleet=True)))


def test_a_key_cannot_write_to_the_terminal(files):
    assert str(files.problem('"\\e[2J\\n": 1', fleet=True)).isprintable()


def test_a_fault_in_an_anchor_is_reported_once(files):
    assert files.problem("  c: &c {port: x}\n  d: *c\n  e: {<<: *c}", fleet=True).line == 5


@pytest.mark.parametrize(
    ("protected", "stopped", "refused"),
    [
        ("servers: all, systemd: dog", "servers: b, systemd: dog.service", True),
        ("servers: a, systemd: dog", "servers: alias, systemd: dog", True),
        ("servers: a, systemd: dog", "servers: b, systemd: dog", False),
        ("servers: a, systemd: dog", "servers: a, systemd: {unit: dog, user: u}", False),
        ("servers: a, process: ^/dog", "servers: a, process: {match: ^/dog, start: x}", True),
        (
            "servers: a, kubernetes: {context: c, resources: job/x}",
            "servers: b, kubernetes: {context: c, resources: [job/y, job/x]}",
            True,
        ),
    ],
)
def test_one_target_cannot_be_both_protected_and_stopped(files, protected, stopped, refused):
    daemons = f"bot: {{role: agent, {stopped}}}, dog: {{role: protected, {protected}}}"
    text = f"  alias: {{address: a}}\ndaemons: {{{daemons}}}"
    if refused:
        assert "this is the protected 'dog'" in files.problem(text, fleet=True).message
    else:
        assert list(files.load(text, fleet=True).daemons) == ["bot", "dog"]


def _doubling(first, wrap, times):
    lines = (f"x-{at + 1}: &n{at + 1} {wrap.replace('@', f'*n{at}')}" for at in range(times))
    return "\n".join([f"x-0: &n0 {first}", *lines])


PAST_A_LIMIT = {
    "bytes": (lambda: "#" * MAX_BYTES, TOO_LARGE),
    "aliases": (lambda: _doubling("[a]", "[@, @]", 45), TOO_LARGE),
    "merges": (lambda: _doubling("{a: b}", "{<<: [@, @]}", 24), TOO_LARGE),
    "nesting": (lambda: "x-: " + "[" * 100_000, TOO_DEEP),
    "nesting by aliases": (lambda: _doubling("[]", "[@]", 49), TOO_DEEP),
    "one range": (lambda: "  c[1:999999999999]:", TOO_MANY_SERVERS),
    "ranges multiplied": (lambda: "  c[1:9999]d[1:9999]e[1:9999]:", TOO_MANY_SERVERS),
    "servers written out": (lambda: "".join(f"  c{n}:\n" for n in range(30_000)), TOO_MANY_SERVERS),
    "ranges added": (lambda: "  c[1:19999]:", TOO_MANY_SERVERS),
    "groups": (lambda: f"  c[1:19000]: {{groups: {[f'g{n}' for n in range(999)]}}}", TOO_MANY_MEMBERS),
    "overlapping ranges": (
        lambda: (
            f"  c[1:19000]:\nenv_files: {{path: /x, servers: {[f'c[{n}:19000]' for n in range(1, 999)]}}}"
        ),
        TOO_MANY_STEPS,
    ),
    "steps": (
        lambda: "  c[1:19000]:\nenv_files:" + "\n- {servers: all, path: /x}" * 26,
        TOO_MANY_STEPS,
    ),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused(files, case):
    make, message = PAST_A_LIMIT[case]
    assert files.problem(make(), fleet=True).message == message


def test_a_file_at_the_limits_loads(files):
    text = (
        "  c[1:19998]:\nenv_files:" + "\n- {servers: all, path: /x}" * 24 + "\n" + _doubling("[]", "[@]", 48)
    )
    inventory = files.load(text, fleet=True)
    assert len(inventory.servers) + sum(len(one.servers) for one in inventory.env_files) == MAX_STEPS
