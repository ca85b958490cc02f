"""The default drafter on scripted replies, with a real tokenizer. Drafts have at most 7 tokens."""

import inspect
import json
import random
import textwrap

import numpy as np
import pytest

from ds4.chat.conversation import Chat, Message, Tool, ToolCall
from ds4.chat.format import ChatFormat
from ds4.model.source.source import ModelSource
from ds4.model.source.tokenizer import load_tokenizer
from ds4.speculate.drafter import Context
from ds4.speculate.lookup import copier, sources
from ds4.speculate.lookup.copier import Copier
from ds4.speculate.lookup.sources import SourceBuilder, Sources
from ds4.speculate.lookup.views import plain_views
from ds4.tokens import as_tokens
from tests.chat.vendors import CALLERS, vendor

FILE = inspect.getsource(textwrap.dedent) + "\n" + inspect.getsource(textwrap.indent)
STRINGS = {key: {"type": "string"} for key in ("path", "old_string", "new_string")}
EDIT = Tool("edit", parameters={"type": "object", "properties": STRINGS})
LISTINGS = {
    "Claude Code": "{n:6}→{line}",
    "cat -n": "{n:6}\t{line}",
    "a tab alone": "{n}\t{line}",
    "opencode": "{n}: {line}",
    "older opencode": "{n:05}| {line}",
    "Cline": "{n:3} | {line}",
    "Codex": "L{n}: {line}",
    "grep -n": "{n}:{line}",
    "grep -rn": "src/my-app/a.py:{n}:{line}",
    "grep's context": "src/my-app/a.py-{n}-{line}",
}


def listed(text, pattern=LISTINGS["cat -n"]):
    lines = (pattern.format(n=n, line=line) for n, line in enumerate(text.splitlines(), 1))
    return "<file>\n" + "\n".join(lines) + "\n</file>"


def after_reading(result):
    call = Message("assistant", tool_calls=(ToolCall("call00001", "edit", "{}"),))
    answer = Message("tool", result, tool_call_id="call00001")
    return Chat((Message("user", "Fix it."), call, answer), (EDIT,))


@pytest.fixture(scope="module")
def chats(smollm2):
    tokenizer = load_tokenizer(ModelSource.read(smollm2))
    return ChatFormat(tokenizer, vocabulary=tokenizer.size, think=False)


def passes(prompt, reply, found=None):
    tokens, propose, count = as_tokens(prompt), Copier().begin(), 0
    while left := reply[len(tokens) - len(prompt) :]:
        draft = propose(Context(tokens, None, None, 0, sources=found), 7)
        pairs = zip(draft.tokens if draft else (), left, strict=False)
        right = next((at for at, (a, b) in enumerate([*pairs, (0, 1)]) if a != b))
        tokens.extend(left[: right + 1])
        count += 1
    return count


def tokens_a_pass(chats, chat, text, prediction="", views=True):
    prompt, reply = chats.prompt(chat), chats.tokenize(text)
    found = SourceBuilder(chats).build(prompt, prediction) if views else None
    return len(reply) / passes(prompt.tokens, reply, found)


@pytest.mark.parametrize("pattern", LISTINGS.values(), ids=LISTINGS)
@pytest.mark.parametrize("text", [FILE, "    a = 1\n\n    b = 2\n", "\tif a {\n\t\tb()\n"])
def test_line_numbers_are_stripped(pattern, text):
    assert plain_views(listed(text, pattern)) == [text]
    trimmed = "\n".join(line.rstrip() for line in listed(text, pattern).splitlines())
    assert plain_views(trimmed) == [text]


def test_a_diff_gives_both_sides_and_json_gives_its_strings():
    diff = "--- a/x\n+++ b/x\n@@ -1,2 +1,2 @@\n def f():\n-    a\n+    b\n\\ No newline\n"
    assert plain_views(diff) == ["def f():\n    a\n", "def f():\n    b\n"]
    assert plain_views(json.dumps({"output": "1:a\n2:b", "code": 0})) == ["1:a\n2:b", "a\nb\n"]


@pytest.mark.parametrize("text", [FILE, "", "{", "{" * 9999, '{"a":' * 9999, "1. One\n2. Two"])
def test_other_text_has_no_view(text):
    assert plain_views(text) == []


def test_a_numbered_file_is_copied_plain_and_escaped(chats):
    chat = after_reading(listed(FILE))
    for reply in (FILE, json.dumps(FILE)):
        assert tokens_a_pass(chats, chat, reply) > 7.5
        assert tokens_a_pass(chats, chat, reply, views=False) < 5


def test_a_whole_edit_with_its_markup(chats):
    old = FILE[FILE.index("    if predicate is None") :]
    arguments = {"path": "a.py", "old_string": old, "new_string": old.replace("line", "row")}
    call = json.dumps({"name": "edit", "arguments": arguments})
    reply = f"<tool_call>\n{call}\n</tool_call>"
    chat = after_reading(listed(FILE))
    assert tokens_a_pass(chats, chat, reply) > 4
    assert tokens_a_pass(chats, chat, reply, views=False) < 3


@pytest.mark.parametrize("name", CALLERS)
def test_each_format_has_its_markup_and_its_escapes_drafted(name):
    model, text = vendor(name), 'if a:\n    print("b")\n    return c\n'
    prompt = model.format.prompt(after_reading(listed(text)))
    found = SourceBuilder(model.format).build(prompt)
    viewed = model.format.decode(found.text[found.prompt_length + 8 :])
    call = prompt.plan.calls.example("edit", "path", text, "")
    assert call.partition("if a:")[0] in viewed
    assert call[call.index("if a:") : call.index("return c")] in viewed
    assert "old_string" in viewed


@pytest.mark.parametrize(
    ("new", "removed", "lost"), [([9001], 1, 1), ([], 3, 1), ([9001, 9002], 1, 3), ([], 40, 2)]
)
def test_the_source_is_picked_up_after_a_change(new, removed, lost):
    """Every pair of tokens occurs again later in the prompt, followed by something else."""
    source = list(range(100, 300))
    decoys = [token for a in source for token in (a, a + 1, 7)]
    prompt = [*source, *range(1000, 1300), *decoys, *source[:16]]
    reply = [*source[16:48], *new, *source[48 + removed :][:64]]
    # The first stretch takes four passes, and what is left of the second at most eight.
    assert passes(prompt, reply) <= 4 + lost + 8


def test_a_prediction_is_followed_from_its_first_token(chats):
    chat = Chat((Message("user", "Write it."),))
    assert tokens_a_pass(chats, chat, FILE, prediction=FILE) > 7.7
    assert tokens_a_pass(chats, chat, "Here:\n" + FILE.replace("text", "s"), prediction=FILE) > 6
    assert tokens_a_pass(chats, chat, FILE) < 1.6


def test_views_are_built_once_and_within_bounds(chats, monkeypatch):
    monkeypatch.setattr(sources, "CACHE_BYTES", 30_000)
    monkeypatch.setattr(sources, "MOST_VIEWED_CHARACTERS", 3 * len(listed(FILE)) + 100)
    builder, seen, messages = SourceBuilder(chats), [], ()
    monkeypatch.setattr(sources, "plain_views", lambda text: seen.append(text) or [text])
    for number in range(12):
        messages += (Message("user", f"{number} {listed(FILE)}"),)
        prompt = chats.prompt(Chat(messages))
        found = builder.build(prompt)
    assert seen == [message.content for message in messages]
    assert len(found.text) < 1.3 * len(prompt.tokens)
    assert 0 < builder._cache.currsize <= 30_000


@pytest.mark.parametrize("vocabulary", [3, 5000])
def test_a_search_compares_few_places_in_a_long_history_or_reply(vocabulary, monkeypatch):
    compared, candidates = [], copier._Search._candidates

    def counted(search, text):
        compared.append(len(starts := candidates(search, text)))
        return starts

    monkeypatch.setattr(copier._Search, "_candidates", counted)
    history, reply = np.random.default_rng(0).integers(vocabulary, size=(2, 200_000)).tolist()
    tokens, found, propose = as_tokens(history), Sources(history), Copier().begin()
    tokens.extend(reply[:20_000])
    for text in (history, reply):
        start = random.Random(1).randrange(10_000)
        tokens.extend(text[start : start + 30])
        draft = propose(Context(tokens, None, None, 0, sources=found), 7)
        # In text of three tokens, too many places look alike for all to be compared.
        assert vocabulary == 3 or draft.tokens == text[start + 30 : start + 37]
    assert max(compared) < 300


def test_a_replaced_token_is_replaced_again_until_the_reply_keeps_it():
    lines = [[*range(start, start + 18), 7] for start in range(100, 400, 20)]
    source = [token for line in lines for token in line]
    renamed = [8 if token == 7 else token for token in source]
    first_only = renamed[:19] + source[19:]
    unchanged, every, once = (passes(source, reply) for reply in (source, renamed, first_only))
    assert every <= unchanged + 1
    assert once <= unchanged + 2
