"""Made-up messages, with texts that can be found again in what a template makes of them."""

import json

from ds4.chat.prompt.template import Entry

RULES, QUESTION, FOLLOW_UP = "ProbeRules", "ProbeQuestion", "ProbeFollowUp"
THOUGHT, ANSWER, RESULT = "ProbeThought", "ProbeAnswer", "ProbeResult"
NAME, PURPOSE, KEY, VALUE = "probe_tool", "ProbePurpose", "probe_key", "ProbeValue"

TOOL: Entry = {
    "type": "function",
    "function": {
        "name": NAME,
        "description": PURPOSE,
        "parameters": {
            "type": "object",
            "properties": {KEY: {"type": "string", "description": "A key."}},
            "required": [KEY],
        },
    },
}


def system(text: str = RULES) -> Entry:
    return {"role": "system", "content": text}


def user(text: str = QUESTION) -> Entry:
    return {"role": "user", "content": text}


def assistant(text: str | None = ANSWER) -> Entry:
    return {"role": "assistant", "content": text, "reasoning_content": THOUGHT, "thinking": THOUGHT}


def call(id: str, *, as_text: bool, value: str = VALUE) -> Entry:
    arguments = json.dumps({KEY: value}) if as_text else {KEY: value}
    return {"id": id, "type": "function", "function": {"name": NAME, "arguments": arguments}}


def result(id: str) -> Entry:
    return {"role": "tool", "content": RESULT, "tool_call_id": id, "name": NAME}
