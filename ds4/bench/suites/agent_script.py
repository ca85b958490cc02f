"""All that a coding agent and its user say in one session, and the history that results.

The model's turns are not scripted: each is the server's own reply, sent back as an agent would send
it. A scripted turn would differ from what the server has just generated and cached. Every server
would then prefill text that in real use it has already decoded, and one that cannot cut its cache
back, as with a recurrent model, would start again at every step.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ds4.bench import prose
from ds4.bench.client.exchange import Message, TimedReply, user
from ds4.bench.harness.plan import Plan
from ds4.bench.suites import tasks

STEPS = ("task", "read 1", "edit 1", "read 2", "edit 2", "new turn", "regenerate")
"""Each request, named for the last thing in its prompt."""
LAST_RESULT = "All tests pass."

_FILES = ("orders.py", "stock.py")
_SHOWN_LINES = 4
_RULES = (
    "You are a coding agent in a Python project. Think briefly. Make one tool call at a time, and"
    " read a file before you edit it. Keep edits small, and leave the line numbers out of them."
    " When the task is done, say in a few sentences what you changed."
)
_TOOLS = {
    "read": ("Returns a file with numbered lines.", ("path",)),
    "edit": ("Replaces text that occurs once in a file.", ("path", "old_string", "new_string")),
    "grep": ("Lists the lines that match a pattern.", ("pattern",)),
    "bash": ("Runs a shell command.", ("command",)),
}


@dataclass(frozen=True)
class Turn:
    speaker: Literal["tool", "user"]
    text: str


@dataclass(frozen=True)
class Script:
    tools: tuple[Mapping[str, object], ...]
    """Empty if the system prompt lists them."""
    opening: tuple[Message, ...]
    turns: tuple[Turn, ...]
    """What follows each reply but the last two: the last turn is sent twice."""


def write_script(plan: Plan, session: int, tag: str, *, tools_as_text: bool) -> Script:
    """The text depends only on the plan and the session's number, apart from `tag`.

    The tag opens both the system prompt and the tools, since a template may put either first.
    """
    tools = tuple(
        _tool(name, f"{tag} {summary}" if name == "read" else summary, parameters)
        for name, (summary, parameters) in _TOOLS.items()
    )
    listing = "\n".join(map(json.dumps, tools))
    notes = prose.passage(plan.agent_system_characters - len(_RULES) - len(listing), session)
    system = f"{tag} {_RULES}\n\nThe project's notes:\n{notes}"
    if tools_as_text:
        system += f"\n\nTo call one of these tools, reply with its name and arguments:\n{listing}"

    turns = []
    for index, name in enumerate(_FILES):
        code = tasks.code(plan.agent_file_functions, len(_FILES) * session + index)
        edited = code.replace("def ", "def old_", 1).splitlines()[:_SHOWN_LINES]
        result = f"Edited {name}. It now begins:\n" + tasks.numbered("\n".join(edited))
        ending = f"\n{LAST_RESULT}" if name == _FILES[-1] else ""
        turns += [Turn("tool", tasks.numbered(code)), Turn("tool", result + ending)]
    task = f"Put old_ before the name of the first function in {_FILES[0]}, then in {_FILES[1]}."
    return Script(
        tools=() if tools_as_text else tools,
        opening=({"role": "system", "content": system}, *user(task)),
        turns=(*turns, Turn("user", f"Do the same for the second function in {_FILES[0]}.")),
    )


def continued(reply: TimedReply, turn: Turn, *, with_reasoning: bool) -> list[Message]:
    """The reply as history, and then the turn.

    A tool's result answers the reply's first call, whatever that asked for. If the reply has no
    call, the result comes as the user's message, as from an agent that reads calls out of text.
    """
    # Some servers stream the blank lines around a thought or a call, which templates add again.
    framed = reply.reasoning or reply.calls
    said: dict[str, object] = {
        "role": "assistant",
        "content": reply.answer.strip() if framed else reply.answer,
    }
    if with_reasoning and (thought := reply.reasoning.strip()):
        # Servers and templates differ in which of the two they read.
        said |= {"reasoning_content": thought, "reasoning": thought}
    if not reply.calls:
        return [said, *user(turn.text)]
    said["tool_calls"] = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in reply.calls
    ]
    results = [{"role": "tool", "tool_call_id": c.id, "content": "Not run."} for c in reply.calls]
    if turn.speaker == "user":
        return [said, *results, *user(turn.text)]
    results[0]["content"] = turn.text
    return [said, *results]


def _tool(name: str, description: str, parameters: tuple[str, ...]) -> Mapping[str, object]:
    properties = {parameter: {"type": "string"} for parameter in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}
