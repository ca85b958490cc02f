"""Each drafter through the whole service, against the same service with none."""

import json
import shutil
from contextlib import closing

import httpx2
import mlx.core as mx
import pytest

from ds4.chat.conversation import Chat, Message, Thinking, Tool, ToolChoice
from ds4.engine.request import Sampling
from ds4.errors import ModelError
from ds4.service.requests import ChatRequest, Generation
from ds4.service.startup import start
from ds4.settings import Ngram, NgramMod, Settings, Speculation
from tests.support.architectures import CACHE_KINDS
from tests.support.asking import ask_all
from tests.support.drafts import assert_partly_accepted, assert_same_reply
from tests.support.driving import text
from tests.support.script import Script
from tests.support.serving import serving

pytestmark = pytest.mark.usefixtures("eager")

SCRIPT = Script(thinking="endless", endless=True)
SMALL = Ngram(1, 6)
LOOKUPS = {
    "auto": Speculation(),
    "ngram-simple": Speculation(types=("ngram-simple",), ngram_simple=SMALL),
    "ngram-map-k": Speculation(types=("ngram-map-k",), ngram_map_k=SMALL),
    "ngram-map-k4v": Speculation(types=("ngram-map-k4v",), ngram_map_k4v=Ngram(1, 3)),
    "ngram-mod": Speculation(types=("ngram-mod",), ngram_mod=NgramMod(2, 1, 6)),
}
REQUESTS = [
    ChatRequest(
        Chat((Message("user", f"Question {seed}"),), thinking=Thinking(thinks, budget=11)),
        Generation(sampling=Sampling(temperature=heat, seed=seed), max_tokens=30, logprobs=0),
    )
    for seed, (thinks, heat) in enumerate([(True, 0), (False, 0), (True, 0.7), (False, 0.7)])
]


def serve(folder, speculation):
    return closing(start(Settings(model=str(folder), kernels="off", speculation=speculation)))


def blurred(folder, destination, amount):
    """A draft model that is right some of the time."""
    shutil.copytree(folder, destination)
    weights = mx.load(str(folder / "model.safetensors"))
    noise = {
        name: weight + amount * weight.std() * mx.random.normal(weight.shape, key=mx.random.key(i))
        for i, (name, weight) in enumerate(sorted(weights.items()))
    }
    mx.save_safetensors(str(destination / "model.safetensors"), noise)
    return str(destination)


@pytest.fixture(scope="module", params=CACHE_KINDS.values(), ids=CACHE_KINDS)
def plain(request, tiny_model):
    folder = tiny_model(request.param, script=SCRIPT).path
    with serve(folder, Speculation(types=("none",))) as service:
        answers = ask_all(service, REQUESTS)
    assert [bool(answer.message.reasoning) for answer in answers] == [True, False] * 2
    assert all(answer.finished.drafts.drafted == 0 for answer in answers)
    return folder, answers


@pytest.mark.parametrize("drafter", [*LOOKUPS, "draft-model"])
def test_replies_equal_plain_decoding(plain, drafter, tmp_path):
    folder, expected = plain
    speculation = LOOKUPS.get(drafter) or Speculation(
        types=("draft-model",), draft_model=blurred(folder, tmp_path / "draft", 0.35)
    )
    with serve(folder, speculation) as service:
        alone = [ask_all(service, [request])[0] for request in REQUESTS]
        batched = ask_all(service, REQUESTS)
    for answers in (alone, batched):
        for answer, reference in zip(answers, expected, strict=True):
            assert (answer.message, answer.ids) == (reference.message, reference.ids)
            assert answer.logprobs == pytest.approx(reference.logprobs, abs=1e-3)
        drafts = [answer.finished.drafts for answer in answers]
        assert 0 < sum(each.accepted for each in drafts) < sum(each.drafted for each in drafts)
    assert alone[0].finished.drafts.pooled == 0
    assert any(answer.finished.drafts.pooled_accepted for answer in batched) == (
        drafter == "ngram-mod"
    )


def test_drafts_inside_a_schema_and_a_forced_tool_call(tiny_model):
    folder = tiny_model(script=Script(call=("count", {"up": [1, 1, 2]}))).path
    digits = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 12, "maxItems": 12}
    schema = {"type": "object", "properties": {"up": digits}, "required": ["up"]}
    schema["additionalProperties"] = False
    question = (Message("user", "Count."),)
    tool = Tool("count", parameters=schema, strict=True)
    requests = [
        ChatRequest(chat, Generation(max_tokens=150, logprobs=0))
        for chat in (Chat(question, schema=schema), Chat(question, (tool,), ToolChoice("required")))
    ]
    with serve(folder, Speculation(types=("none",))) as service:
        expected = ask_all(service, requests)
    with serve(folder, Speculation()) as service:
        answers = [ask_all(service, [request])[0] for request in requests]
    texts = [answers[0].message.content, answers[1].message.tool_calls[0].arguments]
    for answer, reference, written in zip(answers, expected, texts, strict=True):
        assert answer.ids == reference.ids
        assert answer.logprobs == pytest.approx(reference.logprobs, abs=1e-3)
        assert len(json.loads(written)["up"]) == 12
        assert 0 < answer.finished.drafts.accepted < answer.finished.drafts.drafted


def test_timings_report_the_drafts(tiny_model):
    body = {"prompt": "Go", "max_tokens": 40}
    speculation = Speculation(types=("ngram-mod",), ngram_mod=NgramMod(2, 1, 6))
    with serve(tiny_model(script=SCRIPT).path, speculation) as service, serving(service) as url:
        first, repeat = (
            httpx2.post(f"{url}/v1/completions", json=body).json()["timings"] for _ in range(2)
        )
    assert first["draft_n"] == first["draft_n_accepted"] == 39 - first["decode_rounds"] > 20
    assert first["mean_acceptance_length"] == pytest.approx(39 / first["decode_rounds"])
    assert first["draft_n_pooled"] == 0 < repeat["draft_n_pooled_accepted"]


def test_a_draft_model_shares_the_targets_noise(drive, architecture, tiny_model):
    twin = str(tiny_model(architecture, script=None).path)
    driver = drive(architecture, speculation=Speculation(types=("draft-model",), draft_model=twin))
    drafts = driver.run(text(30), 40, temperature=1.5, seed=2).outcome.drafts
    assert drafts.accepted == drafts.drafted > 30


def test_a_tree_accepts_more_than_the_chain_in_it(drive, tiny_model, tmp_path, overlap):
    draft = blurred(tiny_model(script=None).path, tmp_path / "draft", 0.25)
    plain = drive().run(text(30), 40)
    chain, tree = (
        drive(
            speculation=Speculation(types=("draft-model",), draft_model=draft, tree_budget=budget)
        ).run(text(30), 40)
        for budget in (0, 24)
    )
    for reply in (chain, tree):
        assert_same_reply(reply, plain)
        assert_partly_accepted(reply)
    assert tree.outcome.drafts.rounds < chain.outcome.drafts.rounds


def test_a_draft_model_with_a_short_context_follows_a_long_reply(drive, tiny_model):
    short = str(tiny_model(script=None, config={"max_position_embeddings": 32}).path)
    reply = drive(speculation=Speculation(draft_model=short)).run(text(50), 60)
    assert_same_reply(reply, drive().run(text(50), 60))
    assert_partly_accepted(reply)


def test_a_draft_model_with_another_vocabulary_is_refused(drive, tiny_model):
    with pytest.raises(ModelError, match="vocabularies differ"):
        drive(speculation=Speculation(draft_model=str(tiny_model().path)))
