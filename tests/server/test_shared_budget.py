"""Two busy models within one memory budget."""

import shutil
from concurrent.futures import ThreadPoolExecutor

from ds4.engine.executor import Executor
from ds4.model import memory
from tests.server.deployment import ANSWER
from tests.server.several import CHAT, several
from tests.server.showing import chat_part
from tests.support.pictures import noise, saved
from tests.support.script import Script


def test_requests_that_do_not_fit_together_take_turns(tiny_model, tmp_path, monkeypatch):
    for name in ("first", "second"):
        shutil.copytree(tiny_model(script=Script(endless=True)).path, tmp_path / name)
    live, totals, execute = {}, [], Executor.execute

    def watched(self, batch):
        live[self] = sum(work.sequence.reserved_bytes for work in batch)
        totals.append(sum(live.values()))
        yield from execute(self, batch)
        live[self] *= not all(work.sequence.has_ended for work in batch)

    monkeypatch.setattr(Executor, "execute", watched)
    monkeypatch.setattr(memory, "_allowances", {})
    with several(tmp_path, memory_mb=4, prefill_chunk=128) as server, ThreadPoolExecutor() as pool:
        server.post("/v1/completions", model="second", max_tokens=1)
        services = [listing.loaded for listing in server.service.resident()]
        length = services[0].info.context // 2

        def ask(name, token):
            fields = {"model": name, "prompt": [token] * length, "max_tokens": 20}
            return server.post("/v1/completions", **fields)["usage"]["completion_tokens"]

        assert list(pool.map(ask, ["first", "second"] * 2, range(70, 74))) == [20] * 4
    free_bytes = 4 * memory.MB - sum(service.info.weight_bytes for service in services)
    assert free_bytes * 3 / 8 < max(totals) <= free_bytes * 3 / 4


def test_an_idle_model_does_not_keep_a_vision_tower_from_loading(
    tiny_model, vision_model, tmp_path, monkeypatch
):
    shutil.copytree(tiny_model().path, tmp_path / "first")
    shutil.copytree(vision_model("qwen3_5").path, tmp_path / "seer")
    monkeypatch.setattr(memory, "_allowances", {})
    content = [chat_part(saved(noise(1))), {"type": "text", "text": "word " * 120}]
    with several(tmp_path, memory_mb=4) as server:
        fields = {"model": "seer", "messages": [{"role": "user", "content": content}]}
        assert server.post(CHAT, **fields)["choices"][0]["message"]["content"] == ANSWER
