"""What the engine is asked for when a request leaves settings out."""

import json
import logging
import shutil
from dataclasses import replace
from types import SimpleNamespace

import httpx2
import mlx.core as mx
import pytest

from ds4.chat.conversation import Thinking
from ds4.engine.engine import Engine
from ds4.engine.request import Sampling
from ds4.service.options.presets import published_preset
from ds4.service.requests import CompletionRequest, Generation
from tests.support.asking import ask, ask_all
from tests.support.script import Script
from tests.support.serving import serving
from tests.support.templates import PROMPT_OPENS, Template, shared_template

THINKING = Sampling(temperature=1, top_p=0.95, top_k=20, presence_penalty=1.5)
PLAIN = replace(THINKING, temperature=0.7, top_p=0.8)
TOWER_BYTES = 8 << 20


@pytest.fixture
def submitted(monkeypatch):
    requests, submit = [], Engine.submit

    def spy(self, request, *rest, **options):
        requests.append(request)
        return submit(self, request, *rest, **options)

    monkeypatch.setattr(Engine, "submit", spy)
    return requests


def as_the_default_model(tiny, parent):
    """With the files of mlx-community's Qwen3.5-4B: a tower, and no generation config."""
    folder = shutil.copytree(tiny.path, parent / "Qwen3.5-4B-MLX-4bit")
    (folder / "generation_config.json").unlink()
    text_config = json.loads((folder / "config.json").read_text())
    text_config["eos_token_id"] = tiny.token("<|endoftext|>")
    config = {"model_type": "qwen3_5", "quantization": text_config.pop("quantization")}
    config |= {"text_config": text_config | {"model_type": "qwen3_5_text"}, "vision_config": {}}
    (folder / "config.json").write_text(json.dumps(config))
    weights = mx.load(str(tiny.path / "model.safetensors"))
    assert all(name.startswith("language_model.") for name in weights)
    weights["vision_tower.blocks.0.attn.qkv.weight"] = mx.zeros(TOWER_BYTES, mx.uint8)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return SimpleNamespace(path=folder, script=tiny.script)


@pytest.fixture
def qwen(tiny_model, tmp_path):
    return as_the_default_model(tiny_model("qwen3_5", bits=4, certain=True), tmp_path)


@pytest.mark.parametrize("vendors_template", [False, True])
def test_the_default_model_starts_quietly_and_answers_the_readmes_request(
    serve, tiny_model, tmp_path, submitted, caplog, vendors_template
):
    template, script = PROMPT_OPENS, Script()
    if vendors_template:
        template = Template(shared_template("Qwen3.5-4B"))
        script = Script(chains=(("\n", "Hm", "</think>", *script.answer, template.end),))
    tiny = tiny_model("qwen3_5", bits=4, certain=True, template=template, script=script)
    caplog.set_level(logging.INFO, "ds4")
    service = serve(as_the_default_model(tiny, tmp_path), memory_mb=TOWER_BYTES >> 20)
    assert [record.message for record in caplog.records if record.levelno > logging.INFO] == []
    assert [token.text for token in service.info.stop_tokens] == ["<|endoftext|>", "<|im_end|>"]
    assert service.info.weight_bytes < TOWER_BYTES / 8
    assert (
        "Sampling: temperature 0.7, top_p 0.8, top_k 20, presence_penalty 1.5; when thinking, "
        "temperature 1, top_p 0.95, top_k 20, presence_penalty 1.5; replies of at most 32768 "
        "tokens (from Qwen3.5's defaults)"
    ) in caplog.messages

    with serving(service) as url:
        response = httpx2.post(
            f"{url}/v1/chat/completions",
            content='{"messages": [{"role": "user", "content": "Why is the sky blue?"}]}',
            headers={"Content-Type": "application/x-www-form-urlencoded"},
            timeout=120,
        )
    (choice,) = response.json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (script.answer_text, "stop")
    assert submitted[0].sampling == THINKING


def test_a_vendors_settings_follow_the_mode_and_spare_greedy_and_raw_text(serve, qwen, submitted):
    service = serve(qwen)
    ask(service, "Hi")
    ask(service, "Hi", thinking=Thinking(False))
    ask(service, "Hi", sampling=Sampling(temperature=0), max_tokens=40000)
    ask_all(service, [CompletionRequest("Hi", Generation(max_tokens=1))])
    assert [request.sampling for request in submitted] == [
        THINKING,
        PLAIN,
        replace(THINKING, temperature=0, presence_penalty=None),
        replace(PLAIN, presence_penalty=None),
    ]
    assert [request.max_tokens for request in submitted] == [32768, 32768, 40000, 1]


def test_a_request_wins_over_the_flags_and_those_over_the_model(serve, qwen, submitted):
    service = serve(qwen, think=False, top_k=0, min_p=0.1, temperature=0.5, max_tokens=2)
    ask(service, "Hi", sampling=Sampling(temperature=0.2))
    assert submitted[0].sampling == replace(PLAIN, top_k=0, min_p=0.1, temperature=0.2)
    assert submitted[0].max_tokens == 2


def test_files_that_give_any_setting_get_none_of_the_vendors(serve, qwen, submitted):
    (qwen.path / "generation_config.json").write_text('{"top_k": 3}')
    ask(serve(qwen), "Hi")
    assert submitted[0].sampling == Sampling(top_k=3)


@pytest.mark.parametrize("budget", [0, 5])
def test_the_default_thinking_budget_gives_way_to_a_requests(serve, tiny_model, budget):
    service = serve(tiny_model(script=Script(thinking="endless")), reasoning_budget=budget)
    answers = ask(service, "Why?"), ask(service, "Why?", thinking=Thinking(budget=9))
    assert [answer.finished.usage.reasoning_tokens for answer in answers] == [budget, 9]


@pytest.mark.parametrize(
    ("model_type", "name", "origin"),
    [
        ("qwen3_5_moe", "my-model", "Qwen3.5"),
        ("qwen3_5", "mlx-community/Qwen3.6-27B-4bit", "Qwen3.6"),
        ("qwen3_next", "x", "Qwen"),
        ("qwen2", "DeepSeek-R1-Distill-Qwen-7B", "DeepSeek R1"),
        ("gemma4_text", "x", "Gemma"),
        ("glm4_moe", "GLM-4.5-Air", "GLM-4.5"),
        ("glm_moe_dsa", "x", "GLM"),
        ("llama", "Meta-Llama-3.1-8B-Instruct", "Llama 3"),
        ("llama", "SmolLM2-135M-Instruct", "ds4"),
    ],
)
def test_a_family_is_known_by_its_type_and_name(model_type, name, origin):
    assert published_preset(model_type, name).origin == origin
