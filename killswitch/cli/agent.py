"""`killswitch agent`."""

from collections.abc import Callable
from typing import Any

import click

from killswitch.cli._agent_requests import local_journal, lock_time, put
from killswitch.cli._command import Handler, epilog, reason_option, shared_options, subcommand
from killswitch.cli._invocation import Invocation
from killswitch.identity import login
from killswitch.report.lines import Line, Tone

agent = click.Group(
    "agent",
    help="Stop, steer and answer single agents.\n\nOn this machine, or with --server over SSH.",
    params=shared_options(),
    epilog=epilog("""
        killswitch agent list --server broker
        killswitch agent stop scribe --reason "looping"
        killswitch agent questions
        killswitch agent hands-off add acme --for 2h
    """),
)
hands_off = click.Group("hands-off", help="Lock things that no agent may touch.", params=shared_options())
agent.add_command(hands_off)

_session = click.argument("session_id", metavar="SESSION")
_for = click.option(
    "--for", "seconds", default="24h", metavar="TIME", callback=lock_time, help="How long to lock (24h)."
)


def _request(name: str, parent: click.Group = agent) -> Callable[[Handler], click.Command]:
    """A subcommand with the options that say whose gate folder is meant."""

    def decorate(handler: Handler) -> click.Command:
        command = subcommand(name, parent=parent)(handler)
        command.params += [
            click.Option(["--server"], metavar="NAME", help="On this server of the inventory."),
            click.Option(["--user"], metavar="NAME", help="With --server: only this user's agents."),
            click.Option(["--gate-dir"], metavar="PATH", help="The agents' KILLSWITCH_GATE_DIR."),
        ]
        return command

    return decorate


@_request("list")
def list_sessions(run: Invocation, **options: Any) -> int:
    """Show the sessions and their state."""
    return put(run, "list", options)


@_request("stop")
@_session
@reason_option
@click.option("--hands-off", "entity", metavar="ENTITY", help="Also lock this; both or neither.")
@_for
def stop(run: Invocation, **options: Any) -> int:
    """Stop a session and its descendants."""
    return put(run, "stop", options)


@_request("clear")
@_session
def clear(run: Invocation, **options: Any) -> int:
    """Lift a session's stop, never a halt."""
    return put(run, "clear", options)


@_request("steer")
@_session
@click.argument("message", nargs=-1, required=True)
def steer(run: Invocation, message: tuple[str, ...], **options: Any) -> int:
    """Send words to a turn's next step."""
    return put(run, "steer", {**options, "message": " ".join(message)})


@_request("interrupt")
@_session
def interrupt(run: Invocation, **options: Any) -> int:
    """End a turn after the step under way."""
    return put(run, "interrupt", options)


@_request("questions")
@click.argument("session_id", metavar="[SESSION]", required=False)
def questions(run: Invocation, **options: Any) -> int:
    """Show the questions that await a person."""
    return put(run, "questions", options)


@_request("answer")
@click.argument("question_id", metavar="QUESTION")
@click.argument("text", nargs=-1, required=True)
@click.option("--session", "session_id", metavar="SESSION", help="Refuse if another session asked it.")
@click.option("--run", "run_id", type=int, metavar="ID", help="Refuse if another run asked it.")
def answer(run: Invocation, text: tuple[str, ...], run_id: int | None, **options: Any) -> int:
    """Answer a question. It permits nothing."""
    return put(run, "answer", {**options, "text": " ".join(text), "run": run_id})


@_request("approve")
@_session
@click.argument("target")
@click.option("--act", type=click.Choice(["net", "read", "write", "exec", "tool"]), default="net")
def approve(run: Invocation, **options: Any) -> int:
    """Consent to one target for one session."""
    return put(run, "approve", options)


@_request("refusals")
@_session
def refusals(run: Invocation, **options: Any) -> int:
    """Show what a session's policy refused."""
    return put(run, "refusals", options)


@_request("list", hands_off)
def list_locks(run: Invocation, **options: Any) -> int:
    """Show the locks."""
    return put(run, "locks", options)


@_request("add", hands_off)
@click.argument("entity")
@reason_option
@_for
def add_lock(run: Invocation, **options: Any) -> int:
    """Lock an entity for a while."""
    return put(run, "lock", options)


@_request("remove", hands_off)
@click.argument("entity")
def remove_lock(run: Invocation, **options: Any) -> int:
    """Lift a lock early."""
    return put(run, "unlock", options)


@subcommand("install-hook", parent=agent)
@click.argument("settings", required=False, type=click.Path(readable=False))
def install_hook(run: Invocation, settings: str | None) -> None:
    """Put the gate before Claude Code's tools.

    Adds a PreToolUse hook to SETTINGS (~/.claude/settings.json) and keeps what is there.
    """
    from killswitch.agents import claude_settings

    path = claude_settings.default_path() if settings is None else settings
    command = claude_settings.hook_command()
    changed, warnings = claude_settings.install(path, command)
    outcome = {"success": True, "settings": path, "command": command, "changed": changed}
    journal, _ = local_journal(run)
    journal.audit("agent", operation="install-hook", actor=login(), **outcome)
    warnings += journal.take_warnings()
    done = f"Added the hook to {path}; restart Claude Code" if changed else f"The hook is already in {path}"
    lines = [*(Line(f"Warning: {warning}", Tone.WARN) for warning in warnings), Line(done, Tone.GOOD)]
    run.report({**outcome, "warnings": warnings}, lines)
