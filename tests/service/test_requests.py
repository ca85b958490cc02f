import gc
import json
import logging
import stat
import weakref

import pytest

from ds4.chat.conversation import Message, Thinking
from ds4.engine.request import Sampling
from ds4.errors import ContextOverflowError, Ds4Error, RequestError
from ds4.service.requests import CompletionRequest, Generation
from tests.support.asking import ask, ask_all, chat_request
from tests.support.script import Script


def complete(service, prompt, **generation):
    return ask_all(service, [CompletionRequest(prompt, Generation(logprobs=0, **generation))])


def test_choices_differ_repeat_with_a_seed_and_share_one_prefill(serve, tiny_model, architecture):
    service = serve(tiny_model(architecture, script=None))
    request = chat_request("x" * 80, n=3, max_tokens=5, sampling=Sampling(temperature=2, seed=1))
    first = ask_all(service, [request])
    assert len({tuple(answer.ids) for answer in first}) == 3
    assert [answer.computed for answer in first[1:]] == [1, 1]
    assert [answer.ids for answer in ask_all(service, [request])] == [a.ids for a in first]


def test_defaults_come_from_the_generation_config(serve, tiny_model, caplog):
    generation = {"temperature": 5.0, "top_k": 1, "top_p": "high"}
    service = serve(tiny_model(script=None, generation=generation))
    greedy, default, wide = (
        complete(service, "abc", max_tokens=8, sampling=sampling)[0].ids
        for sampling in (Sampling(temperature=0), Sampling(), Sampling(top_k=10**6, seed=1))
    )
    assert greedy == default != wide
    assert "generation_config.json: top_p must be a valid number, not 'high'" in caplog.text


def test_the_reply_limit_is_the_requests_or_the_servers_within_the_context(serve, tiny_model):
    service = serve(tiny_model(script=None), context=20, max_tokens=4)
    lengths = [len(complete(service, "abcde", max_tokens=n)[0].ids) for n in (None, 7, 999)]
    assert lengths == [4, 7, 15]
    assert len(complete(service, "a" * 19)[0].ids) == 1
    with pytest.raises(ContextOverflowError, match="prompt is too long: 20 tokens > 19 maximum"):
        complete(service, "a" * 20)


def test_bad_requests_name_their_field(serve, tiny_model):
    service = serve(tiny_model())
    for field, prompt, generation in [
        ("prompt", "", {}),
        ("prompt", [5, 10**6], {}),
        ("prompt", [-1], {}),
        ("max_tokens", "a", {"max_tokens": -1}),
        ("temperature", "a", {"sampling": Sampling(temperature=float("nan"))}),
        ("top_p", "a", {"sampling": Sampling(top_p=2)}),
        ("logit_bias", "a", {"sampling": Sampling(logit_bias={10**6: 1})}),
    ]:
        with pytest.raises(RequestError) as caught:
            complete(service, prompt, **generation)
        assert caught.value.field == field


def test_a_budget_closes_the_block_and_an_answer_follows(serve, tiny_model, overlap):
    model = tiny_model(script=Script(thinking="endless"))
    answer = ask(serve(model), "Why?", thinking=Thinking(budget=9))
    assert answer.finished.usage.reasoning_tokens == 9
    assert (answer.message.content, answer.finished.reason) == (model.script.answer_text, "stop")


def test_a_finished_request_is_freed_without_the_garbage_collector(serve, tiny_model):
    service = serve(tiny_model())
    request = chat_request("Why?")
    chat = weakref.ref(request.chat)
    gc.disable()
    try:
        ask_all(service, [request])
        del request
        service.wait_until_idle()
        assert chat() is None
    finally:
        gc.enable()


def test_nothink_flips_the_default(serve, tiny_model):
    service = serve(tiny_model(), think=False)
    assert not ask(service, "Why?").message.reasoning
    assert ask(service, "Why?", thinking=Thinking(enabled=True)).message.reasoning


def test_the_log_has_stop_ids_and_a_line_per_request_but_no_text(serve, tiny_model, caplog):
    caplog.set_level(logging.INFO, "ds4")
    service = serve(tiny_model())
    assert "'<|im_end|>', from " in caplog.text
    system = Message("system", "Keep the secret.")
    ask(service, system, "first secret")
    service.wait_until_idle()
    ask(service, system, "other secret")
    service.wait_until_idle()
    first, second = (line for line in caplog.messages if line.startswith("Request"))
    assert "none cached" in first
    assert "cached (memory), first difference at token" in second
    assert "in message 1 (user)" in second
    assert "secret" not in caplog.text


def test_the_trace_is_private_and_holds_prompt_cache_and_output(serve, tiny_model, tmp_path):
    model, path = tiny_model(), tmp_path / "trace.jsonl"
    service = serve(model, trace=path)
    for _ in range(2):
        ask(service, 'line one\n{"x": 1}')
        service.wait_until_idle()
    first, second = map(json.loads, path.read_text().splitlines())
    assert 'line one\n{"x": 1}' in first["prompt"]
    assert first["choices"][0]["output"]["content"] == model.script.answer_text
    assert first["choices"][0]["cache"]["cached"] == 0 < second["choices"][0]["cache"]["cached"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(Ds4Error, match="cannot write the trace"):
        serve(model, trace=tmp_path / "missing" / "trace.jsonl")
