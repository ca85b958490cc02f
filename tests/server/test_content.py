"""No block in a chat's history fails every later turn."""

import json

import pytest

from tests.server.deployment import ANSWER, BODIES, HELLO, assert_refused

CHAT, _, RESPONSES, MESSAGES, OLLAMA_CHAT, _ = BODIES
OMITTED = "[image omitted: this model reads only text]"
REPLY = {"role": "assistant", "content": "Hi"}
LOOK = {"type": "text", "text": "Look"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}
IMAGE_URL = {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}}
INPUT_IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,aGk="}
PDF = {"type": "document", "source": {"type": "base64", "data": "aGk="}}
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f"}}]}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}


def said(*parts, role="user"):
    return {"role": role, "content": list(parts)}


def result(*blocks):
    return [USE, said({"type": "tool_result", "tool_use_id": "a", "content": list(blocks)})]


SHOWN = {
    CHAT: said(LOOK, IMAGE_URL),
    RESPONSES: said(LOOK, INPUT_IMAGE),
    MESSAGES: said(LOOK, IMAGE),
    OLLAMA_CHAT: {"role": "user", "content": "Look", "images": ["aGk="]},
}
RETURNED = {
    CHAT: [CALL, {**said(IMAGE_URL, role="tool"), "tool_call_id": "a"}],
    RESPONSES: [
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [INPUT_IMAGE]},
    ],
    MESSAGES: result(IMAGE),
    OLLAMA_CHAT: [CALL, {"role": "tool", "images": ["aGk="]}],
}


def history(path, messages):
    return {"input" if path == RESPONSES else "messages": messages}


@pytest.fixture
def prompt_for(talker, monkeypatch):
    """The prompt that the model was given for a chat, which it must have answered."""
    turns, submit = [], talker.service.submit
    monkeypatch.setattr(talker.service, "submit", lambda *a: turns.append(submit(*a)) or turns[-1])

    def serve(path, messages):
        assert ANSWER in json.dumps(talker.post(path, **history(path, messages)))
        return turns[-1].prompt.text

    return serve


@pytest.mark.parametrize("path", SHOWN)
def test_an_image_is_refused_only_in_the_latest_user_message(talker, prompt_for, path):
    refused = talker.send(path, **history(path, [*HELLO, REPLY, SHOWN[path]]))
    assert "text only" in assert_refused(refused, 400)
    for later in ([REPLY, *HELLO], HELLO):  # Apps keep a refused message in their history.
        prompt = prompt_for(path, [SHOWN[path], *later])
        assert OMITTED in prompt
        assert "Look" in prompt


@pytest.mark.parametrize("path", RETURNED)
def test_an_image_in_a_tool_result_becomes_a_placeholder(prompt_for, path):
    assert f"<tool_response>\n{OMITTED}" in prompt_for(path, [*HELLO, *RETURNED[path]])


TEXT_DOCUMENT = {"type": "document", "title": "Log", "source": {"type": "text", "data": "Rain"}}
FOUND = {"type": "search_result", "source": "a.txt", "title": "Log", "content": [LOOK]}
NAMED = {"type": "tool_reference", "name": "f"}
DEFINED = {"type": "tool_definition", "definition": {"name": "grep", "input_schema": {}}}
SEARCHED = [
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
    {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"type": "other"}]},
]


@pytest.mark.parametrize(
    ("turns", "shown"),
    [
        ([said(TEXT_DOCUMENT)], "Document: Log\nRain"),
        ([said({**PDF, "source": {"type": "content", "content": [LOOK]}})], "Look"),
        ([said(PDF), *HELLO], "[file omitted"),
        ([said(FOUND)], "Search result: Log (a.txt)\nLook"),
        (result(TEXT_DOCUMENT, FOUND), "Rain\nSearch result"),
        (result({"type": "tool_reference", "tool_name": "f"}), "The tool f is now available."),
        ([said({"type": "tool_addition", "tool": NAMED}, role="system")], "f is now available"),
        ([said({"type": "tool_removal", "tool": NAMED}, role="system")], "f is no longer"),
        ([said({"type": "tool_addition", "tool": DEFINED}, role="system")], '"name": "grep"'),
        ([said(*SEARCHED, LOOK, role="assistant"), *HELLO], "assistant\nLook"),
        ([said({"type": "compaction", "content": "So far"}, role="assistant"), *HELLO], "So far"),
    ],
)
def test_anthropics_blocks_reach_the_model_as_text(prompt_for, turns, shown):
    assert shown in prompt_for(MESSAGES, [*HELLO, *turns])


def test_a_new_pdf_is_refused(talker):
    assert "'document'" in assert_refused(talker.send(MESSAGES, messages=[said(PDF)]), 400)
