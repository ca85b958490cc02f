"""At ten times the prompt, history or stored conversations, work grows at most linearly."""

import random
from collections import Counter
from contextlib import closing
from string import ascii_lowercase

import pytest

from ds4.chat.conversation import Chat, Message
from ds4.service.startup import start
from ds4.settings import Settings
from tests.chat.replies import TOOLS, call, results
from tests.chat.vendors import CALLERS, vendor
from tests.robustness.work import RENDERED, TEMPLATE, TOKENIZED, Meter, superlinear
from tests.server.deployment import deploy
from tests.support.asking import ask, ask_all, chat_request
from tests.support.templates import VENDOR_TEMPLATES

QUADRATIC_TEMPLATES = ("gemma4", "v3.2") if VENDOR_TEMPLATES.is_dir() else ()
"""These loop over the messages for each message. ds4 runs a template as its vendor wrote it."""


def words(seed, length):
    return "".join(random.Random(str(seed)).choices(ascii_lowercase + "    ", k=length))


@pytest.fixture(scope="module")
def model(tiny_model):
    """It has a window, so that marks are kept too, and is as cheap as can be."""
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
    return tiny_model("gemma3_text", config=sizes)


@pytest.fixture(scope="module")
def meter():
    with Meter().installed() as meter:
        yield meter


@pytest.fixture(scope="module")
def work_of(model, meter):
    """The work of one HTTP request, from its first byte to the end of its rebuild."""
    with deploy(model, kv_disk_space_mb=0, prefill_chunk=64) as deployment:

        def measure(path, **body):
            with meter.counting() as work:
                deployment.post(path, **body)
                deployment.settle()
            assert all(work[kind] for kind in (RENDERED, TOKENIZED, TEMPLATE))
            assert any(name.startswith("engine/") for name in work)
            assert any(name.startswith("server/") for name in work)
            return work

        yield measure


def test_a_long_prompt(work_of):
    usual, tenfold = (
        work_of("/v1/responses", input=words(length, length)) for length in (500, 5000)
    )
    assert not superlinear(usual, tenfold)


@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"]
)
def test_a_long_history(work_of, path):
    def work(turns):
        roles = ["user", "assistant"] * turns + ["user"]
        said = [{"role": r, "content": words((path, turns, i), 3)} for i, r in enumerate(roles)]
        return work_of(path, **{"input" if path == "/v1/responses" else "messages": said})

    assert not superlinear(work(10), work(100))


def store(service, numbers):
    ask_all(service, [chat_request(words(n, 40), max_tokens=1) for n in numbers])
    service.wait_until_idle()


def test_many_conversations_in_memory(model, meter):
    works = []
    with closing(start(Settings(model=str(model.path), kv_disk_space_mb=0))) as service:
        for stored in (range(12), range(12, 120)):
            store(service, stored)
            assert service.status().checkpoints >= stored.stop
            with meter.counting() as work:
                assert ask(service, words(stored.start, 40)).computed == 1
                service.wait_until_idle()
            works.append(work)
    assert not superlinear(*works)


def test_many_conversations_on_disk(model, meter, tmp_path):
    """A whole run: reading the folder, resuming from it, and saving."""
    settings = Settings(model=str(model.path), kv_disk_dir=tmp_path, kv_cache_min_tokens=32)
    works = []
    for stored in (range(8), range(8, 80)):
        with closing(start(settings)) as service:
            store(service, stored)
        with meter.counting() as work, closing(start(settings)) as service:
            assert ask(service, words(stored.start, 40)).started.cached_tokens > 40
        works.append(Counter({k: n for k, n in work.items() if k.startswith("cache/")}))
    assert works[1].total() > 2 * works[0].total()
    assert not superlinear(*works)


@pytest.mark.parametrize("name", CALLERS)
def test_a_long_history_of_tool_calls_in_each_template(name, meter):
    format = vendor(name).format

    def work(turns):
        messages = []
        for number in range(turns):
            turn = Message("assistant", "", "Hm", (call(id=f"call{number:05}", city="Oslo"),))
            messages += [Message("user", "Go"), turn, *results(turn), Message("assistant", "Sun")]
        chat = Chat((*messages, Message("user", "Go")), tools=TOOLS)
        with meter.counting() as work:
            format.prompt(chat)
            assert format.next_prefix(chat, Message("assistant", "Sun"))
        return work

    grown = superlinear(work(3), work(30))
    assert set(grown) == ({TEMPLATE} if name in QUADRATIC_TEMPLATES else set()), grown
