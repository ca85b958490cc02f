"""The soak script passes a sound server, and its checks can fail."""

import asyncio
import random
from collections import Counter
from dataclasses import replace
from string import ascii_lowercase

import httpx2
import pytest

from ds4.chat.conversation import Message
from ds4.model.memory import MB
from ds4.server.responses.store import ResponseStore
from ds4.service.service import Service
from ds4.service.startup import start
from ds4.settings import Settings
from scripts.soak.apis import CHAT_APIS, TEXT_APIS
from scripts.soak.client import Client
from scripts.soak.memory import ALLOWED_GROWTH_BYTES, OVERHEAD_MB, growth, judge_peak
from scripts.soak.oracle import SPELLING, Oracle
from scripts.soak.saved_chats import SavedChats
from scripts.soak.server import CONTEXT, MEMORY_MB, SoakError
from tests.support.serving import serving


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("soak")
    oracle = Oracle(folder, "gemma3_text")
    service = start(Settings(model=str(folder), context=CONTEXT))
    with serving(service) as url:
        yield oracle, url
    service.close()
    oracle.close()


def play(served, clients, actions, action=Client.act):
    oracle, url = served
    tally = Counter()

    async def use(client):
        async with httpx2.AsyncClient(base_url=url, timeout=120, trust_env=False) as http:
            for _ in range(actions):
                await action(client, http)

    async def use_all():
        await asyncio.gather(*(use(Client(n, 0, oracle, tally)) for n in range(clients)))

    asyncio.run(use_all())
    return tally


def test_clients_get_right_answers_on_every_api(served):
    tally = play(served, clients=4, actions=4)
    tally += play(served, clients=4, actions=2, action=Client.complete_text)
    for api in CHAT_APIS + TEXT_APIS:
        assert any(f"on {api.path}," in name for name in tally)
    assert tally["of those, equal to a cold run"]
    assert tally["of those, as scripted"]


def test_a_server_that_mixes_up_prompts_is_caught(served, monkeypatch):
    submit = Service.submit

    def submit_another(service, request, emit):
        first, *rest = request.chat.messages
        messages = (replace(first, content=first.content.swapcase()), *rest)
        return submit(
            service, replace(request, chat=replace(request.chat, messages=messages)), emit
        )

    monkeypatch.setattr(Service, "submit", submit_another)
    with pytest.raises(SoakError, match="a wrong answer"):
        play(served, clients=1, actions=8, action=Client.take_turn)


def test_stored_responses_are_continued(served):
    tally = play(served, clients=2, actions=6, action=Client.take_turn)
    assert tally["turns sent with previous_response_id"]
    assert not tally["stored responses lost to the restart or to eviction"]


def test_a_store_that_drops_part_of_a_conversation_is_caught(served, monkeypatch):
    put = ResponseStore.put
    monkeypatch.setattr(ResponseStore, "put", lambda store, id, items: put(store, id, items[1:]))
    with pytest.raises(SoakError, match="a wrong answer"):
        play(served, clients=2, actions=6, action=Client.take_turn)


def test_an_answer_fits_only_its_own_conversation(served):
    (oracle, url), api, dice = served, CHAT_APIS[0], random.Random(0)
    chats = [[Message("user", "".join(dice.choices(ascii_lowercase, k=40)))] for _ in range(3)]
    for chat in chats:
        body = api.write(chat, SPELLING, 24) | {"think": False}
        text = api.reply(httpx2.post(url + api.path, json=body, trust_env=False).text).text
        fits = [asyncio.run(oracle.spells(oracle.prompt(each, False), text)) for each in chats]
        assert fits == [each is chat for each in chats]


def test_warm_up_and_a_spike_are_flat_but_a_leak_is_not():
    assert growth([MB * size for size in (100, 150, 190, 200, 200, 200, 260, 200, 200)]) == 0
    assert growth([MB * (200 + number) for number in range(36)]) > ALLOWED_GROWTH_BYTES
    assert growth([MB] * 8) is None


def test_a_peak_past_the_budget_and_the_overhead_is_caught():
    most = (MEMORY_MB + OVERHEAD_MB) * MB
    assert "within" in judge_peak(most)
    with pytest.raises(SoakError, match="more than the budget"):
        judge_peak(most + 1)


def test_a_chat_that_the_server_has_lost_is_caught(served):
    oracle, url = served

    async def go_on(begun):
        chats = SavedChats(oracle, f"seed {begun}")
        async with httpx2.AsyncClient(base_url=url, timeout=120, trust_env=False) as http:
            if begun:
                await chats.begin(http)
            await chats.resume(http, "a restart")

    asyncio.run(go_on(begun=True))
    with pytest.raises(SoakError, match="was lost to a restart"):
        asyncio.run(go_on(begun=False))
