"""`killswitch-gate`: the gate for cron lines, deploy scripts, other languages and Claude Code."""

import contextlib
import os
import sys
import threading

from killswitch.gate.errors import HandsOffError, StopInterrupt
from killswitch.gate.halts import check_agents, check_asset

GO, STOP = 0, 2
DEADLINE = 5.0

USAGE = """\
usage: killswitch-gate trading [ASSET...]   may I trade (these assets)?
       killswitch-gate agents [SESSION]     may an agent (this session) use a tool?
       killswitch-gate hook                 Claude Code's hook; JSON on stdin
       killswitch-gate hook --json          the same, but a stop is JSON and exit 0, which ends its turn
       killswitch-gate mcp [SESSION] -- COMMAND...   run a stdio MCP server behind the gate

Exit 0 means go. Exit 2 means stop, or any error; the reason is on stderr.
Halts are read from KILLSWITCH_DIR, the folder that /etc/killswitch/dir names, or /var/lib/killswitch."""


def main(arguments: list[str] | None = None) -> int:
    """Answer 0 for go and 2 for anything else, because Claude Code takes any other failure for go."""
    words = sys.argv[1:] if arguments is None else arguments
    if words in (["-h"], ["--help"]):
        print(USAGE)
        return GO
    try:
        if words[:1] == ["mcp"] and "--" in words[1:3] and words[-1] != "--":
            from killswitch.gate import mcp

            split = words.index("--")
            return mcp.run(words[split + 1 :], *words[1:split])
        refusal = _within_deadline(words)
    except BaseException as error:
        refusal = _explain(error)
    if not refusal:
        return GO
    with contextlib.suppress(OSError):
        os.write(2, f"killswitch: {refusal}\n".encode(errors="replace"))
    return STOP


def _within_deadline(words: list[str]) -> str:
    """Why to stop, or "". The work has its own thread, since a hung mount ignores signals."""
    verdict = [f"no answer within {DEADLINE:g}s; check that stdin is closed and no gate folder's disk hangs"]

    def work() -> None:
        try:
            verdict.append(_ask(words))
        except BaseException as error:
            verdict.append(_explain(error))

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    worker.join(DEADLINE)
    return verdict[-1]


def _ask(words: list[str]) -> str:
    name, rest = (words[0] if words else ""), words[1:]
    if words == ["hook", "--json"]:
        return _hook_with_json()
    if any(word.startswith("-") for word in rest):
        return USAGE
    if name == "trading":
        # No evidence: this process is gone in a moment, and sparing its parent must not be a matter of luck.
        for asset in rest or (None,):
            check_asset(asset, witness=False)
    elif name == "agents" and len(rest) <= 1:
        _check_sessions(rest)
    elif words == ["hook"]:
        from killswitch.gate import hook

        _check_sessions([])
        hook.check(hook.read_event())
    else:
        return USAGE
    return ""


def _hook_with_json() -> str:
    """Exit 2 blocks one tool, and the model tries on. It is what is left if no answer can be written."""
    from killswitch.gate import hook

    event = hook.read_event()
    try:
        _check_sessions([])
        hook.check(event)
    except StopInterrupt as stop:
        hook.end_turn(event, f"killswitch: {_explain(stop)}")
    return ""


def _check_sessions(named: list[str]) -> None:
    """A process that a session started is one of its descendants."""
    check_agents()
    inherited = os.environ.get("KILLSWITCH_SESSION")
    for session_id in [*named, inherited] if inherited else named:
        from killswitch.gate.protocol import StopProtocol

        StopProtocol().pre_tool_check(session_id)


def _explain(error: BaseException) -> str:
    from killswitch.text import printable

    expected = isinstance(error, StopInterrupt | HandsOffError | ValueError)
    return printable(str(error) if expected and str(error) else f"cannot tell, so stop: {error!r}")
