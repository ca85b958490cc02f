"""Made-up messages, with texts that can be found again in what a template makes of them."""

from ds4.chat.prompt.template import Entry, Template

RULES, QUESTION, FOLLOW_UP = "ProbeRules", "ProbeQuestion", "ProbeFollowUp"
THOUGHT, ANSWER, RESULT = "ProbeThought", "ProbeAnswer", "ProbeResult"
NAME, PURPOSE, KEY, VALUE = "probe_tool", "ProbePurpose", "probe_key", "ProbeValue"
OTHER_KEY, OTHER_VALUE = "second_key", "ProbeSecond"
ID_STEM = "probe000"
"""With a digit after it, this is a call's id, in the nine characters that Mistral demands."""
CALL = (NAME, {KEY: VALUE})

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


def call(id: str = f"{ID_STEM}0", name: str = NAME, arguments: object = CALL[1]) -> Entry:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(id: str = f"{ID_STEM}0") -> Entry:
    return {"role": "tool", "content": RESULT, "tool_call_id": id, "name": NAME}


def loop(calls: list[Entry], text: str | None) -> list[Entry]:
    """A question, a turn with this text and these calls, and a result for each call."""
    turn = {"role": "assistant", "content": text, "tool_calls": calls}
    return [user(), turn, *(result(each["id"]) for each in calls)]


def turn_in_parts(template: Template) -> str:
    """A rendered answer with its thought as a part of the content. Empty if parts are unknown."""
    parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]
    text = template.probe([user(), {"role": "assistant", "content": parts}], open_reply=False)
    # A template that knows no parts prints the list itself.
    return text if THOUGHT in text and "type" not in text.partition(QUESTION)[2] else ""


def in_order(text: str, *parts: str) -> bool:
    places = [text.find(part) for part in parts]
    return -1 not in places and places == sorted(places)
