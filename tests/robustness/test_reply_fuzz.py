"""Whatever tokens a model writes, they parse, and the reply can be sent back."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds4.chat.conversation import Message, ToolCall, ToolChoice
from tests.chat.replies import CLOCK, WEATHER, ask, call, extend, feed, fold, results, written
from tests.chat.vendors import CALLERS, VENDORS, vendor
from tests.robustness.fuzzing import examples
from tests.server.deployment import BODIES, VERDICT, deploy
from tests.server.deployment import WEATHER as FUNCTION
from tests.support.script import Script

TOOLS = (WEATHER, CLOCK)
PIECE = re.compile(r"<[^<>]*>|\[[A-Z_/]+\]|\w+|.", re.DOTALL)
ODD = ["NaN", "1e999", "9" * 5000, "[" * 1500, "{a:" * 1200, "\\ud800", "\\u12", "\0", "\n\n", " "]
TURN = Message(
    "assistant",
    "Well",
    "Hm",
    (call(city="a\\ é", days=3, exact=True, hours=[1.5], where={"a": None}),),
)


def token_runs(model, name):
    """A well-formed reply in pieces, and the runs of tokens that may be spliced into it."""
    text = written(model, ask(tools=TOOLS), TURN) if name in CALLERS else "Hm</think>\n\nWell"
    pieces = PIECE.findall(text)
    markers = f"{VENDORS[name].special} {VENDORS[name].unflagged} {VENDORS[name].stops}".split()
    words = st.sampled_from(pieces + markers) | st.sampled_from(ODD)
    any_token = st.integers(0, model.vocabulary - 1).map(lambda token: [token])
    runs = words.map(model.encode) | words.map(model.spell) | any_token
    return [model.encode(piece) for piece in pieces], runs


@pytest.mark.parametrize("name", VENDORS)
def test_any_tokens_parse_and_can_be_sent_back(name):
    model = vendor(name)
    original, runs = token_runs(model, name)
    splice = st.tuples(
        st.sampled_from(range(len(original) + 1)),
        st.sampled_from([0, 1, 1, 2, len(original)]),
        st.lists(runs, max_size=6),
    )

    @examples(12)
    @given(st.lists(splice, max_size=4), st.booleans(), st.booleans(), st.sampled_from(["", "é"]))
    def parse(splices, think, ended, stop):
        chat, pieces = ask(think=think, tools=TOOLS if name in CALLERS else ()), list(original)
        for at, length, inserted in splices:
            pieces[at : at + length] = inserted
        parser = model.format.parser(model.format.prompt(chat), [stop] if stop else [])
        reply = feed(parser, [token for piece in pieces for token in piece], ended=ended)
        calls = (each.name + each.arguments for each in reply.tool_calls)
        "".join([reply.content, reply.reasoning or "", *calls]).encode()  # No half characters.
        following = results(reply, "Result") or [Message("user", "Result")]
        assert "Result" in model.format.prompt(extend(chat, reply, *following)).text

    parse()


@pytest.mark.parametrize("name", ["qwen3", "gemma4"])
@pytest.mark.parametrize("closed", [True, False])
@pytest.mark.parametrize("depth", [190, 600, 5000])
def test_a_call_by_a_model_stuck_on_a_bracket_can_be_sent_back(name, closed, depth):
    arguments = '{"hours": ' + "[" * depth + ("]" * depth + "}") * closed
    turn = Message("assistant", tool_calls=(ToolCall("call_1", "get_weather", arguments),))
    chat = extend(ask(tools=TOOLS), turn, *results(turn))
    assert "[" * depth in vendor(name).format.prompt(chat).text


@pytest.mark.parametrize("name", CALLERS)
def test_any_tokens_that_a_grammar_allows_parse(name):
    model = vendor(name)
    rules = [
        {"schema": VERDICT},
        {"tools": TOOLS, "tool_choice": ToolChoice("required")},
        {"tools": (replace(WEATHER, strict=True),), "schema": VERDICT},
    ]

    @examples(3)
    @given(st.sampled_from(rules), st.booleans(), st.integers(0, 2**32))
    def walk(rule, think, seed):
        dice = np.random.default_rng(seed)
        chat = ask(think=think, budget=5 if think else None, **rule)
        parser, deltas = model.format.parser(model.format.prompt(chat), ()), []
        for _ in range(80):
            tokens = parser.take_forced() or [dice.choice(allowed(parser, model.vocabulary))]
            if parser.done or tokens[0] in model.format.stop_ids.ids:
                break
            for token in tokens:
                deltas += parser.push(int(token))
            if parser.done:
                break
        deltas += parser.finish(parser.done)
        assert fold(deltas) == parser.message()
        for each in parser.message().tool_calls if parser.done else ():
            assert isinstance(json.loads(each.arguments), dict)

    walk()


def allowed(parser, vocabulary):
    mask = parser.allowed()
    if mask is None:
        return np.arange(vocabulary)
    tokens = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")[:vocabulary])
    assert len(tokens), "the grammar allows no token"
    return tokens


def test_a_babbling_model_fails_no_reply_on_any_api(tiny_model):
    """Sampled hot, it leaves its script for any token, markers and stray bytes among them."""
    model = tiny_model(script=Script(call=("get_weather", {"city": "Oslo"})))
    nested = {"tools": [{"type": "function", "function": FUNCTION}]}
    routes = {
        "/v1/chat/completions": nested | {"logprobs": True},
        "/v1/responses": {"tools": [{"type": "function", **FUNCTION}], "top_logprobs": 1},
        "/v1/messages": {"tools": [FUNCTION | {"input_schema": FUNCTION["parameters"]}]},
        "/api/chat": nested,
    }
    markers = ("<think>", "</think>", "<tool_call>", "</tool_call>", "\n\n")
    bias = {str(model.token(marker)): 2 for marker in markers}

    with deploy(model, max_tokens=30) as deployment:

        @examples(16)
        @given(st.sampled_from(list(routes)), st.booleans(), st.floats(0.5, 1), st.integers(0, 999))
        def babble(path, stream, temperature, seed):
            sampling = {"temperature": temperature, "seed": seed, "logit_bias": bias}
            body = BODIES[path] | routes[path] | sampling | {"options": sampling, "think": True}
            response = deployment.http.post(path, json=body | {"stream": stream})
            assert response.status_code == 200, response.text
            lines = [line.removeprefix("data: ") for line in response.content.decode().split("\n")]
            last = [json.loads(line) for line in lines if line[:1] == "{"][-1]
            assert not last.get("error"), response.text
            assert last.get("type") != "response.failed", response.text

        babble()
        assert deployment.http.get("/health").status_code == 200
