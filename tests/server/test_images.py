"""Images on every API, with tiny models that see."""

import json
import shutil
from dataclasses import replace

import pytest

import ds4
from tests.server.deployment import ANSWER, HELLO, assert_refused, deploy
from tests.server.showing import (
    APIS,
    anthropic_part,
    ask_chat,
    chat_part,
    converse,
    responses_part,
    written,
)
from tests.support.pictures import in_base64, noise, saved

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ROWS = 24
"""For the 96 by 64 pixels of `noise`, in the tiny Qwen model."""
REPLY = {"role": "assistant", "content": ANSWER}
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def file(seed):
    return saved(noise(seed))


@pytest.fixture(scope="module")
def seer(vision_model):
    with deploy(vision_model("qwen3_5")) as deployment:
        yield deployment


def user(*parts):
    return {"role": "user", "content": list(parts)}


def showing(data):
    """For each route, a body with this image in it, and the image's place there."""
    text = in_base64(data) if isinstance(data, bytes) else data
    result = {"type": "tool_result", "tool_use_id": "a"}
    source = {"type": "base64", "data": text} if data is not text else {"type": "url", "url": text}
    block = {"type": "image", "source": source}
    document = {"type": "document", "source": {"type": "content", "content": [block]}}
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    called = [*HELLO, {"role": "assistant", "content": [use]}]
    part = {"type": "image_url", "image_url": text}
    tool = {"role": "tool", "tool_call_id": "a", "content": [part]}
    output = [{"type": "input_image", "image_url": text}]
    items = [
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": output},
    ]
    turn = {"role": "assistant", "tool_calls": [CALL]}
    return [
        (CHAT, {"messages": [user(part), REPLY, *HELLO]}, "messages[0].content[0]"),
        (CHAT, {"messages": [*HELLO, turn, tool]}, "messages[2].content[0]"),
        (RESPONSES, {"input": [*HELLO, *items]}, "input[2].output[0]"),
        (
            MESSAGES,
            {"messages": [*called, user(result | {"content": [block], "is_error": True})]},
            "messages[2].content[0].content[0]",
        ),
        (MESSAGES, {"messages": [user(document)]}, "messages[0].content[0].source.content[0]"),
        ("/api/chat", {"messages": [{**HELLO[0], "images": [text]}]}, "messages[0].images[0]"),
        ("/api/generate", {"images": [text]}, "images[0]"),
    ]


@pytest.mark.parametrize("number", range(4), ids=APIS)
def test_a_conversation_reads_each_image_once(seer, decoded, number):
    files = [file(10 * number + seed) for seed in range(3)]
    api = list(APIS)[number]
    answers = converse(seer, api, decoded, files, ["What?", "Why?"], rows=ROWS, limit=200)
    assert answers == [ANSWER] * 4


@pytest.mark.parametrize("case", range(7))
def test_an_image_is_seen_wherever_it_stands(seer, case):
    path, body, _ = showing(file(100 + case))[case]
    before = seer.service.status().encoded_images
    assert ANSWER in json.dumps(seer.post(path, **body))
    seer.settle()
    assert seer.service.status().encoded_images == before + 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("data", "cause"),
    [(file(1)[:4000], "damaged"), (b"text", "not a PNG"), ("https://example.invalid/a", "a URL")],
    ids=["cut", "text", "url"],
)
def test_a_bad_image_is_a_400_that_names_its_place(seer, data, cause, stream):
    for path, body, place in showing(data):
        message = assert_refused(seer.send(path, **body, stream=stream), 400)
        assert message.startswith(f"{place}: ")
        assert cause in message


def test_a_stored_response_keeps_its_image(seer, decoded):
    data, create = file(200), seer.openai.responses.create
    first = create(model="", input=written([[data, "What?"]], responses_part, "input_text"))
    seer.settle()
    second = create(model="", input="Why?", previous_response_id=first.id)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens > ROWS
    assert decoded == [data]
    listed = seer.http.get(f"{RESPONSES}/{first.id}/input_items").json()["data"]
    assert listed[0]["content"][0] == responses_part(data)


def test_ollamas_context_takes_a_new_image_but_cannot_hold_one(seer):
    context = seer.post("/api/generate")["context"]
    shown = seer.post("/api/generate", context=context, images=[in_base64(file(201))])
    assert shown["response"] == ANSWER
    assert "/api/chat" in assert_refused(seer.send("/api/generate", context=shown["context"]), 400)
    assert "images" in assert_refused(seer.send("/api/generate", raw=True, images=["a"]), 400)


def test_clients_are_told_that_the_model_sees(seer):
    assert seer.http.get("/v1/models").json()["data"][0]["sees"] is True
    assert seer.anthropic.models.list().data[0].capabilities.image_input.supported
    assert "vision" in seer.ollama.show("any").capabilities
    assert seer.http.get("/props").json()["modalities"]["vision"] is True


@pytest.mark.parametrize("family", ["smolvlm", "gemma4"])
def test_a_restart_decodes_no_old_image(vision_model, decoded, tmp_path, family):
    settings = {"kv_disk_dir": tmp_path, "kv_cache_min_tokens": 1}
    turns = [[file(300), "What?"]]
    with deploy(vision_model(family), **settings) as server:
        first = ask_chat(server, turns, 200)
        server.settle()
    with deploy(vision_model(family), **settings) as server:
        second = ask_chat(server, [*turns, first.text, ["Why?"]], 200)
        server.settle()
        assert server.service.status().encoded_images == 0
        assert (second.text, len(decoded)) == (ANSWER, 1)
        assert second.cached_tokens > first.prompt_tokens - 5

        def count(part):
            path = f"{RESPONSES}/input_tokens"
            return server.post(path, input=[user(part)])["input_tokens"]

        low = count(responses_part(file(1), "low"))
        assert low == count(chat_part(file(1), detail="low"))
        assert low < count(responses_part(file(1), "original"))


def test_a_tower_that_cannot_be_used_is_named(vision_model, tmp_path):
    model = vision_model("qwen3_5")
    folder = shutil.copytree(model.path, tmp_path / "model")
    config = model.config | {"vision_config": model.config["vision_config"] | {"depth": 3}}
    (folder / "config.json").write_text(json.dumps(config))
    with deploy(replace(model, path=folder)) as server:
        refused = server.send(MESSAGES, messages=[user(anthropic_part(file(1)))])
        assert "ds4 cannot use its vision tower" in assert_refused(refused, 400)
        assert "vision" not in server.ollama.show("any").capabilities
        assert ask_chat(server, [[file(1)], ANSWER, ["Well?"]], 200).text == ANSWER


def test_the_python_api_takes_paths_bytes_and_pillow_images(seer, tmp_path):
    model, path = ds4.Model(seer.service), tmp_path / "a.png"
    path.write_bytes(file(400))
    try:
        plain = model.chat("What?").prompt_tokens
        for given in (path, str(path), file(400), noise(400).convert("CMYK")):
            reply = model.chat("What?", images=[given])
            assert (reply.text, reply.prompt_tokens) == (ANSWER, plain + ROWS + 2)
        mixed = [{"role": "user", "content": ["Wh", path, "at?", noise(401)]}]
        assert "".join(chunk.text for chunk in model.stream(mixed, detail="low")) == ANSWER
        for bad, cause in ((tmp_path / "none.png", "none.png: No such"), (7, r"images\[0\] must")):
            with pytest.raises(ds4.RequestError, match=cause):
                model.chat("What?", images=[bad])
    finally:
        ds4.api._open_services.discard(seer.service)


def test_the_context_falls_to_what_fits_beside_the_tower(vision_model):
    with deploy(vision_model("smolvlm"), memory_mb=3) as server:
        before = server.openai.models.retrieve("any").context_length
        server.post(CHAT, messages=[user(chat_part(file(1)))], max_tokens=1)
        after = server.openai.models.retrieve("any").context_length
        assert after < before
        refusal = assert_refused(server.send("/v1/completions", prompt=[70] * after), 400)
        assert f"{after - 1} maximum" in refusal
        server.settle()
        budget = server.service._engine._budget
        assert budget.sequence_bytes(after) <= budget.cache_bytes < budget.sequence_bytes(before)


@pytest.mark.parametrize("image_first", [True, False])
def test_a_warm_request_serves_whichever_side_of_the_text_the_image_is_on(seer, image_first):
    def ask(text, max_tokens):
        parts = [chat_part(file(40 + image_first)), {"type": "text", "text": text}]
        messages = [user(*(parts if image_first else parts[::-1]))]
        usage = seer.post(CHAT, messages=messages, max_tokens=max_tokens)["usage"]
        return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]

    ask("A long paste. " * 9, 0)
    encoded = seer.service.status().encoded_images
    assert ask("A long paste. " * 9 + "Why?", 1) < 25 + ROWS * (not image_first)
    assert seer.service.status().encoded_images == encoded
