"""Tiny models through the whole engine, with the Metal kernels against plain ops."""

from contextlib import closing

import mlx.core as mx
import pytest
from openai import OpenAI

from ds4.engine.sampling.sampler import Drawn
from ds4.service.startup import start
from ds4.settings import Settings
from tests.support.driving import Driver, text
from tests.support.serving import serving

SAMPLED = {"temperature": 1.5, "top_k": 40, "top_p": 0.9}
COMMON = {"attend_split", "attend_merge", "copy_rows", "sample_peaks", "sample_pick"}
FUSED = {"add_norm", "attention_prologue"}


def converse(driver):
    """Three chats at once, past their windows. Then each branches off at a checkpoint's mark."""
    prompts = [text(length, seed) for seed, length in enumerate((30, 45, 70))]
    with driver.paused():
        first = [
            driver.submit(prompt, 20, marks=(len(prompt) - 5,), seed=seed, **SAMPLED)
            for seed, prompt in enumerate(prompts)
        ]
    driver.wait(*first)
    with driver.paused():
        second = [
            driver.submit(prompt[:-5] + text(4, 9), 6, seed=seed, **SAMPLED)
            for seed, prompt in enumerate(prompts)
        ]
    driver.wait(*second)
    return first + second


@pytest.mark.parametrize(
    ("architecture", "kernels"),
    [
        ("qwen3", COMMON | FUSED),
        ("gemma4_text", COMMON),
        ("gpt_oss", COMMON | {"add_norm"}),
        ("qwen3_5", COMMON | FUSED | {"gated_delta"}),
    ],
)
def test_replies_match_plain_ops_across_checkpoints(tiny_model, as_on_a_mac, architecture, kernels):
    folder = tiny_model(architecture, script=None).path
    with closing(Driver(folder, kernels="off")) as plain:
        expected = converse(plain)

    backend = as_on_a_mac()
    with closing(Driver(folder, kernels="auto")) as driver:
        assert {verdict.outcome for verdict in driver.profile.verdicts} == {"kept"}
        backend.launches.clear()
        checked = set(backend.variants)
        replies = converse(driver)

    for reply, reference in zip(replies, expected, strict=True):
        assert reply.error is None
        assert reply.ids == reference.ids
        assert reply.logprobs == pytest.approx(reference.logprobs, abs=1e-3)
    assert [reply.resume.cached for reply in replies[3:]] == [25, 40, 65]
    assert set(backend.launches) == kernels
    assert backend.variants == checked, "a request had to wait for a compile"


def test_a_served_chat_thinks_answers_and_resumes(tiny_model, as_on_a_mac):
    model, backend = tiny_model("gemma3_text", certain=True), as_on_a_mac()
    messages = [{"role": "user", "content": "A question that is longer than the window."}]
    with (
        closing(start(Settings(model=str(model.path)))) as service,
        serving(service) as url,
        OpenAI(base_url=f"{url}/v1", api_key="unused") as client,
    ):
        backend.launches.clear()
        for _ in range(2):
            reply = client.chat.completions.create(model="", messages=messages, temperature=0.7)
            assert reply.choices[0].message.content == model.script.answer_text
            messages += [{"role": "assistant", "content": model.script.answer_text}, messages[0]]
    assert reply.usage.prompt_tokens_details.cached_tokens > 0
    assert {"copy_rows", "sample_pick"} <= set(backend.launches)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_decoded_token_costs_one_submission_and_one_overlapped_wait(
    tiny_model, monkeypatch, batch
):
    monkeypatch.setenv("DS4_MAC_SETTINGS", "cpu")
    calls = []

    def record(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (calls.append(name), real(*args))[1])

    with closing(Driver(tiny_model("qwen3_5", script=None).path)) as driver:
        for owner, name in [(mx, "eval"), (mx, "async_eval"), (mx, "synchronize"), (Drawn, "read")]:
            record(owner, name)
        for name in ("item", "tolist", "__bool__", "__int__", "__float__"):
            record(mx.array, name)
        with driver.paused():
            options = {**SAMPLED, "logprobs": None}
            replies = [driver.submit(text(4, seed), 24, **options) for seed in range(batch)]
        driver.wait(*replies)

    # A step is submitted before the one ahead of it is read: two submissions precede a read.
    step = ["async_eval", "read", "tolist"]
    reads = [index for index, name in enumerate(calls) if name == "read"]
    assert calls[reads[0] + 2 : reads[21] + 2] == ["async_eval", *step * 21]
