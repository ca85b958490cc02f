"""Predictions and grammars as drafts, on a model whose tokens are random letters."""

import pytest

from ds4.settings import Speculation
from tests.server.deployment import HELLO, assert_refused, deploy
from tests.support.drafts import open_gate

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def servers(tiny_model):
    model = tiny_model(script=None)
    with (
        deploy(model) as drafting,
        deploy(model, speculation=Speculation(types=("none",))) as plain,
    ):
        yield drafting, plain


def complete(server, **fields):
    letters = server.service.chat_format.tokenize("abcdefghijklmnopqrstuvwxyz")
    options = {"max_tokens": 60, "seed": 1, "temperature": 1, "reasoning_effort": "none"}
    reply = server.openai.chat.completions.create(
        model="any", messages=HELLO, logit_bias=dict.fromkeys(letters, 50), **options, **fields
    )
    return reply.choices[0].message.content, reply.usage.completion_tokens_details, reply.timings


def test_a_prediction_changes_only_the_number_of_passes(servers, monkeypatch):
    open_gate(monkeypatch)
    drafting, plain = servers
    expected, counts, _ = complete(plain, prediction={"type": "content", "content": "abc"})
    assert (len(expected), counts.accepted_prediction_tokens) == (60, 0)

    text, counts, timings = complete(drafting, prediction={"type": "content", "content": expected})
    assert (text, counts.rejected_prediction_tokens) == (expected, 0)
    assert counts.accepted_prediction_tokens == timings["draft_n_accepted"] > 50

    parts = [{"type": "text", "text": each} for each in (expected[:20], "?", expected[21:])]
    text, counts, _ = complete(drafting, prediction={"type": "content", "content": parts})
    assert text == expected
    assert counts.accepted_prediction_tokens > 45
    assert counts.rejected_prediction_tokens > 0


@pytest.mark.parametrize(
    "prediction", ["abc", {"type": "file", "content": "a"}, {"content": 1}, {}]
)
def test_a_malformed_prediction_is_refused(servers, prediction):
    assert "prediction" in assert_refused(servers[0].send(CHAT, prediction=prediction), 400)


def test_what_a_schema_forces_is_drafted(servers, monkeypatch):
    open_gate(monkeypatch)
    properties = {"the_verdict_of_the_jury": {"enum": ["guilty as charged", "not proven"]}}
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    form = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": schema}}
    (text, _, timings), (expected, _, plain) = (
        complete(server, response_format=form) for server in servers
    )
    assert text == expected
    assert timings["decode_rounds"] <= plain["decode_rounds"] - 25
