import mlx.core as mx
import pytest

from ds4.engine import scheduler as scheduling
from ds4.engine.batch import ALONE_SECONDS, ChunkSizer
from ds4.errors import ModelError
from tests.support.driving import WIDE, text


def test_the_context_is_the_models_own_or_less_on_request(drive, caplog):
    config = {"max_position_embeddings": 300}
    contexts = [drive(config=config, context=wanted).profile.context for wanted in (None, 99, 999)]
    assert contexts == [300, 99, 300]
    assert "999 tokens cut to the model's own 300" in caplog.text


def test_the_context_shrinks_to_what_fits_and_a_request_that_long_runs(drive, architecture):
    driver = drive(architecture, config=WIDE, memory_mb=4)
    context = driver.profile.context
    assert 200 < context < 2000
    held = []
    reply = driver.run(
        text(context - 4), 4, on_token=lambda _: held.append(driver.engine.status().live_bytes)
    )
    assert reply.outcome.reason == "length"
    status = driver.idle_status()
    assert 0 < status.weight_bytes + max(held) <= status.budget_bytes == 4 << 20


def test_weights_over_the_budget_are_refused_before_loading(drive, monkeypatch):
    monkeypatch.setattr(mx, "eval", lambda *args: pytest.fail("read"))
    with pytest.raises(ModelError, match=r"MB of weights, and the memory budget is 1 MB"):
        drive(config={"intermediate_size": 1024}, memory_mb=1)


def test_replies_that_outgrow_memory_together_take_turns_and_stay_right(
    drive, overlap, monkeypatch
):
    monkeypatch.setattr(scheduling, "_REPLY_ALLOWANCE", 8)
    driver = drive(config=WIDE, memory_mb=3)
    budget, scheduler = driver.loop.budget, driver.loop.scheduler
    assert 2 * budget.sequence_bytes(250) <= budget.cache_bytes < 2 * budget.sequence_bytes(270)
    used, waited = [], []

    def measure(_):
        live = sum(sequence.checkpoint.cache.nbytes for sequence in scheduler.running)
        reserved = sum(sequence.reserved_bytes for sequence in scheduler.running)
        used.append(max(live, reserved) + driver.loop.cache._store.nbytes)
        waited.append(len(scheduler.waiting))

    options = {"temperature": 1, "seed": 1}
    with driver.paused():
        replies = [driver.submit(text(230, i), 40, on_token=measure, **options) for i in range(2)]
    driver.wait(*replies)

    assert waited[20] == 0 < max(waited)
    assert max(used) <= budget.cache_bytes
    for reply in replies:
        assert reply.ids == driver.run(reply.prompt, 40, **options).ids
        driver.assert_cold(reply)


def test_many_choices_of_a_long_prompt_stay_within_the_budget(drive, overlap):
    # The CPU kernels run without overlap. With it, they would copy a buffer that is being read.
    driver = drive(
        config=WIDE, memory_mb=16, prefill_chunk=32, kernels="off" if overlap else "auto"
    )
    group = object()
    driver.run(text(1000), 1)
    driver.idle_status()
    before = mx.get_active_memory() - driver.engine.status().checkpoint_bytes
    mx.reset_peak_memory()
    with driver.paused():
        choices = [driver.submit(text(1000), 3, group=group) for _ in range(24)]
    driver.wait(*choices)
    assert {choice.resume.cached for choice in choices} == {999}
    assert mx.get_peak_memory() - before <= 16 << 20


def test_a_preempted_reply_resumes_at_its_last_token(drive, architecture, overlap, monkeypatch):
    monkeypatch.setattr(scheduling, "_REPLY_ALLOWANCE", 8)
    extend, calls = scheduling.Scheduler._extend, []

    def refuse_the_second(self, sequence):
        calls.append(len(sequence.tokens) + sequence.in_flight)
        return calls[-1] != sorted({*calls, 999})[1] and extend(self, sequence)

    monkeypatch.setattr(scheduling.Scheduler, "_extend", refuse_the_second)
    driver = drive(architecture)
    driver.assert_cold(driver.run(text(10), 30))
    assert len(set(calls)) >= 2
    assert driver.idle_status().forwarded_tokens == 10 + 29


def test_chunks_shrink_with_the_context_and_the_measured_rate():
    chunks = ChunkSizer(16, 2048, tokens_per_second=1e6)
    assert chunks.chunk(ALONE_SECONDS, 1000) == 2048
    assert chunks.chunk(ALONE_SECONDS, 100_000) < 350
    for _ in range(30):
        chunks.record(200, seconds=2)
    assert chunks.chunk(ALONE_SECONDS, 1000) == 192


def test_a_long_reply_leaves_no_lazy_state_behind(drive, architecture, overlap):
    driver = drive(architecture)
    active = []
    driver.run(text(20), 200, on_token=lambda _: active.append(mx.get_active_memory()))
    assert min(active[-20:]) <= max(active[20:40])


def test_a_prompt_in_many_chunks_grows_its_cache_once(drive):
    driver = drive(prefill_chunk=128)
    sizes = set()

    def measure(_):
        sizes.add(driver.loop.scheduler.running[0].checkpoint.cache.nbytes)

    driver.assert_cold(driver.run(text(900), 2, on_progress=measure))
    assert len(sizes) == 2


def test_an_idle_engine_gives_its_buffer_pool_back(drive):
    driver = drive()
    driver.run(text(200))
    driver.idle_status()
    assert mx.get_cache_memory() == 0
