"""An agent under a policy that a person can steer, answer and stop. A fixed script stands in for the model.

python examples/agent.py /tmp/notes
killswitch agent questions              # in another terminal
killswitch agent answer QUESTION Tides
"""

import sys
from pathlib import Path

from killswitch.gate import HandsOffError
from killswitch.session import Policy, PolicyError, Session, allow, deny


def model(history):
    """The next tool call, or None. Call a real model here."""
    results = [entry["text"] for entry in history if entry["role"] == "tool"]
    if not results:
        return "ask", "What should the note be about?"
    return {1: ("write", ".env"), 2: ("write", "note.txt")}.get(len(results))


def use_tool(session, folder, history, tool, argument):
    if tool == "ask":
        return session.ask(argument, choices=["Tides", "Trains"]).text
    try:
        session.check("write", folder / argument, entity=argument)
    except (PolicyError, HandsOffError) as refusal:
        return str(refusal)
    (folder / argument).write_text("".join(f"{entry['role']}: {entry['text']}\n" for entry in history))
    return f"wrote {argument}"


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    layers = {"company": [deny("write", "*/.env")], "task": [allow("write", str(folder))]}
    session = Session("scribe", Policy(layers, default="deny", bounds_children=True))
    while session.wait():  # Returns at once unless a question is open.
        with session.turn(state=[]) as turn:
            for step in turn:
                turn.state += [{"role": "operator", "text": text} for text in step.messages]
                if call := model(turn.state):
                    result = use_tool(session, folder, turn.state, *call)
                    turn.state.append({"role": "tool", "text": result})
                    print(result, flush=True)
                else:
                    turn.finish()
        print(turn.status, flush=True)
        if turn.status != "awaiting_answer":
            return


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "notes"))
