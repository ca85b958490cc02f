"""The tiny models do what other tests rely on, run through plain mlx-lm."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import load
from mlx_lm.models.cache import make_prompt_cache

from tests.support.architectures import ARCHITECTURES
from tests.support.reference import cold_distributions, cold_logprobs, load_model
from tests.support.script import Script
from tests.support.templates import (
    MODEL_OPENS,
    PROMPT_OPENS,
    Template,
    own_template,
    vendor_template,
)

USER = {"role": "user", "content": "Hello"}
THOUGHT, ANSWER = Script().thought_text, Script().answer_text


def noise(length):
    return np.random.default_rng(1).integers(32, 127, length).tolist()


def greedy(model, prompt, limit=16):
    module, _ = load_model(model.path)
    cache = make_prompt_cache(module)
    reply = []
    while len(reply) < limit and model.config["eos_token_id"] not in reply:
        logits = module(mx.array([reply[-1:] or prompt]), cache=cache)
        reply.append(logits[0, -1].argmax().item())
    return reply


def render(model, messages, **options):
    _, tokenizer = load(str(model.path))
    return tokenizer.apply_chat_template(messages, **{"add_generation_prompt": True, **options})


def chat(model, messages, **options):
    return model.decode(greedy(model, render(model, messages, **options)))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("options", [{}, {"bits": 4}], ids=["float32", "4-bit"])
def test_the_script_holds_by_a_wide_margin_in_any_context(tiny_model, architecture, options):
    model = tiny_model(architecture, **options)
    tokens = noise(20) if options else noise(150) + [65] * 50
    rows = cold_distributions(model.path, tokens)
    assert set(rows.argmax(axis=1)) == {model.token("Ahoy")}
    second, first = np.sort(rows)[:, -2:].T
    assert (first - second).min() > 1.5


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_wrong_cache_shows_in_the_scripted_tokens(tiny_model, architecture, monkeypatch):
    model = tiny_model(architecture)
    module, _ = load_model(model.path)
    prompt = noise(100)
    reply = model.encode(f"\n{THOUGHT}</think>\n\n{ANSWER}<|im_end|>")
    expected = cold_logprobs(model.path, [*prompt, reply[0]], reply[1:])

    def cache_of(history):
        cache = make_prompt_cache(module)
        module(mx.array([history]), cache=cache)
        return cache

    def error(cache, rope=mx.fast.rope):
        with monkeypatch.context() as patch:
            patch.setattr(mx.fast, "rope", rope)
            logits = module(mx.array([reply[:-1]]), cache=cache)[0]
        rows = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
        return np.abs(rows[range(len(expected)), reply[1:]] - expected).max()

    def late_rope(*arguments, offset, stock=mx.fast.rope, **options):
        return stock(*arguments, offset=offset + 1, **options)

    assert error(cache_of(prompt)) < 1e-4
    assert error(cache_of([*prompt[:5], 200, *prompt[6:]])) > 1e-2, "one wrong token far back"
    if architecture in ("qwen3_5", "mamba2"):
        stale_first_layer = cache_of(prompt[:-1])[:1] + cache_of(prompt)[1:]
        assert error(stale_first_layer) > 1e-2, "one recurrent state that is one token stale"
    if architecture != "mamba2":
        assert error(cache_of(prompt), late_rope) > 5e-2, "a position off by one"


@pytest.mark.parametrize(("template", "opening"), [(PROMPT_OPENS, ""), (MODEL_OPENS, "<think>")])
def test_thinking_follows_the_switch(tiny_model, template, opening):
    model = tiny_model(template=template)
    assert chat(model, [USER]) == f"{opening}{THOUGHT}</think>\n\n{ANSWER}<|im_end|>"
    assert chat(model, [USER], enable_thinking=False) == f"{ANSWER}<|im_end|>"


def test_endless_thinking_answers_once_it_is_closed(tiny_model):
    model = tiny_model(script=Script(thinking="endless"))
    assert chat(model, [USER]) == THOUGHT * 4
    for closing in ("</think>", "\n</think>\n\n"):
        assert model.decode(greedy(model, model.encode(closing))).strip() == f"{ANSWER}<|im_end|>"


def test_other_endings(tiny_model):
    assert chat(tiny_model(script=Script(thinking="unclosed")), [USER]) == f"{THOUGHT}<|im_end|>"
    endless = tiny_model(script=Script(endless=True))
    assert chat(endless, [USER], enable_thinking=False) == ANSWER * 4


@pytest.mark.parametrize("template", [PROMPT_OPENS, MODEL_OPENS])
def test_a_tool_loop_renders_to_the_sampled_ids(tiny_model, template):
    function = {"name": "get_weather", "arguments": {"city": "Oslo"}}
    model = tiny_model(script=Script(call=tuple(function.values())), template=template)
    prompt = render(model, [USER])
    reply = greedy(model, prompt)
    call = f"<tool_call>\n{json.dumps(function)}\n</tool_call><|im_end|>"
    assert model.decode(reply).endswith(f"{THOUGHT}</think>\n\n{call}")

    called = {"role": "assistant", "reasoning_content": THOUGHT}
    loop = [USER, called | {"tool_calls": [{"function": function}]}, {"role": "tool"}]
    assert render(model, loop)[: len(prompt + reply)] == prompt + reply
    assert chat(model, loop) == f"{ANSWER}<|im_end|>"
    later = render(model, [*loop, {"role": "assistant", "content": ANSWER}, USER])
    assert THOUGHT not in model.decode(later)


def test_chains_and_byte_pieces(tiny_model):
    model = tiny_model(script=Script(chains=(("Price:", b"\xe2", b"\x82\xac"),)))
    reply = greedy(model, model.encode("Price:"))
    assert (len(reply), model.decode(reply)) == (3, "€<|im_end|>")


def test_a_piece_cannot_have_two_successors(tiny_model):
    with pytest.raises(ValueError, match="cannot lead to"):
        tiny_model(script=Script(answer=("la", "la", "land")))


def test_ordinary_text_is_one_token_a_byte(tiny_model):
    text = "Any text,\n\tin any script: 日本語 🙂 \x00"
    assert tiny_model().encode(text) == list(text.encode())


def test_a_vendors_template(tiny_model):
    ours = own_template("chatml", calls="xml", thinking_style="prompt opens")
    model = tiny_model(template=Template(vendor_template("Qwen3.5-4B") or ours))
    assert chat(model, [USER]) == f"{THOUGHT}</think>\n\n{ANSWER}<|im_end|>"


def test_a_certain_script_leaves_nothing_to_chance(tiny_model):
    model = tiny_model(certain=True)
    assert min(cold_logprobs(model.path, noise(20), model.encode(ANSWER))) > -1e-6


def test_a_random_head_is_spread_out_and_never_stops(tiny_model):
    model = tiny_model(script=None)
    rows = cold_distributions(model.path, noise(50))
    assert np.median(rows.max(axis=1)) < np.log(0.5)
    assert rows[:, model.token("<|im_end|>")].max() < -20
