"""MTP heads and DFlash drafters in the engine: replies stay the same, and so does their state."""

from contextlib import closing

import mlx.core as mx
import numpy as np
import pytest

from ds4.cache.disk import tier
from ds4.chat.conversation import Thinking
from ds4.engine.request import Sampling
from ds4.model.forward.span import Span
from ds4.service.startup import start
from ds4.settings import Settings, Speculation
from ds4.speculate.dflash import DFlashDrafter
from ds4.speculate.mtp import MtpDrafter
from tests.support.asking import ask_all, chat_request
from tests.support.drafts import Oracle, assert_partly_accepted
from tests.support.driving import Driver, text
from tests.support.graphs import piles_up
from tests.support.heads import DFLASH_2, MOE, build_dflash, build_mtp, load_head
from tests.support.script import Script

pytestmark = pytest.mark.usefixtures("eager")

SCRIPT = Script(thinking="endless", endless=True)
REQUESTS = [
    chat_request(
        f"Question {seed}",
        thinking=Thinking(thinks, budget=7),
        sampling=Sampling(temperature=heat, seed=seed),
        max_tokens=16,
    )
    for seed, (thinks, heat) in enumerate([(True, 0), (False, 0), (True, 0.45), (False, 0.45)])
]


def speculation(folder, target, kind, tree_budget=0, **options):
    head = (build_mtp if kind == "draft-mtp" else build_dflash)(folder, target, **options)
    return Speculation(types=(kind,), draft_model=str(head), tree_budget=tree_budget)


def serve(target, speculation, kernels="off"):
    settings = Settings(model=str(target.path), kernels=kernels, speculation=speculation)
    return closing(start(settings))


@pytest.fixture(scope="module")
def plain():
    answers = {}

    def of(target):
        if target.path not in answers:
            with serve(target, Speculation(types=("none",))) as service:
                answers[target.path] = ask_all(service, REQUESTS)
        return answers[target.path]

    return of


CASES = {
    "mtp": ("qwen3_5", None, "draft-mtp", {}),
    "mtp with experts": ("qwen3_5", MOE, "draft-mtp", {}),
    "dflash, plain": ("qwen3", None, "draft-dflash", {}),
    "dflash, window": ("gemma3_text", None, "draft-dflash", {}),
    "dflash, recurrent, which cannot branch": ("qwen3_5", None, "draft-dflash", {"tree_budget": 6}),
    "dflash tree": ("qwen3", None, "draft-dflash", {"tree_budget": 6}),
    "dflash 2": ("qwen3", None, "draft-dflash", {"own": DFLASH_2}),
    "dflash 2 tree": ("qwen3", None, "draft-dflash", {"own": DFLASH_2, "tree_budget": 6}),
}


@pytest.mark.parametrize(("family", "config", "kind", "options"), CASES.values(), ids=CASES)
def test_replies_equal_plain_decoding(plain, tiny_model, tmp_path, family, config, kind, options):
    target = tiny_model(family, script=SCRIPT, config=config)
    expected = plain(target)
    assert [bool(answer.message.reasoning) for answer in expected] == [True, False] * 2
    with serve(target, speculation(tmp_path, target, kind, **options), "auto") as service:
        alone = [ask_all(service, [request])[0] for request in REQUESTS]
        batched = ask_all(service, REQUESTS)
    for answer, reference in zip(alone + batched, expected * 2, strict=True):
        assert (answer.message, answer.ids) == (reference.message, reference.ids)
        assert answer.logprobs == pytest.approx(reference.logprobs, abs=1e-3)
        assert 0 < answer.finished.drafts.accepted < answer.finished.drafts.drafted


def head_state(cache):
    state = []
    for layer in cache.head_layers:
        if hasattr(layer, "offset"):
            assert layer.offset == cache.length
        arrays = layer.keys_and_values() if hasattr(layer, "offset") else layer.cache
        state += [np.array(array) for array in arrays]
    return state


@pytest.fixture
def witness(monkeypatch):
    """Notes the head's state before and after each draft, and has an oracle's draft verified."""
    oracle, seen = Oracle([], tree=True), []

    def watch(propose):
        def watched(self, context, depth):
            seen.append((list(context.tokens[:-1]), head_state(context.cache)))
            own = propose(self, context, depth)
            np.testing.assert_equal(head_state(context.cache), seen[-1][1])
            return oracle.propose(context, min(depth, 4)) or own

        return watched

    for drafter in (MtpDrafter, DFlashDrafter):
        monkeypatch.setattr(drafter, "_propose", watch(drafter._propose))
    return oracle, seen


@pytest.mark.parametrize(
    ("family", "kind", "tree_budget", "overlap"),
    [
        ("qwen3_5", "draft-mtp", 0, False),
        ("qwen3_5", "draft-mtp", 0, True),
        ("gemma3_text", "draft-dflash", 0, False),
        ("qwen3", "draft-dflash", 8, True),
    ],
    indirect=["overlap"],
)
def test_the_state_is_always_a_cold_runs(
    drive, tiny_model, tmp_path, witness, overlap, family, kind, tree_budget
):
    (oracle, seen), target = witness, tiny_model(family, script=None)
    options = speculation(tmp_path, target, kind, tree_budget, scripted=False)
    driver = drive(family, speculation=options, prefill_chunk=16)
    runner, _ = load_head(target.path, options.draft_model)

    def assert_cold_state():
        assert seen
        for tokens, state in seen[:2] + seen[2:][-2:]:
            cold = runner.new_cache()
            runner.forward([Span(cold, tokens)])
            for actual, expected in zip(state, head_state(cold), strict=True):
                np.testing.assert_allclose(actual, expected, atol=1e-3)
        seen.clear()

    prompts = [text(23), text(9, 1)]
    first = [driver.run(prompt, 10) for prompt in prompts]
    assert_cold_state()

    # Rollback to the middle of a draft, in a batch.
    oracle.truths = [reply.prompt + reply.ids for reply in first]
    driver.engine._mail.put(lambda loop: loop.cache.shrink(0))
    with driver.paused():
        again = [driver.submit(prompts[0], 10, marks=(20,)), driver.submit(prompts[1], 10)]
    driver.wait(*again)
    assert_partly_accepted(*again)
    assert_cold_state()

    resumed = driver.run(oracle.truths[1] + text(3, 4), 3)
    assert resumed.resume.cached >= 18
    assert_cold_state()

    from_mark = driver.run(text(20) + text(4, 5), 3, marks=(20,))
    assert from_mark.resume.cached == 20
    assert_cold_state()

    prefix = text(20) + text(19, 6)
    driver.engine.prefetch(from_mark.ticket, prefix, ())
    driver.engine.wait_until_idle()
    rebuilt = driver.run([*prefix, 9], 3)
    assert (rebuilt.resume.cached, rebuilt.resume.source) == (39, "rebuild")
    assert_cold_state()


@pytest.mark.parametrize("kind", ["draft-mtp", "draft-dflash"])
def test_a_head_shares_the_targets_noise(drive, tiny_model, tmp_path, kind):
    """At this temperature the noise alone decides, so even a random head is right."""
    head = speculation(tmp_path, tiny_model("qwen3_5", script=None), kind, scripted=False)
    reply = drive("qwen3_5", speculation=head).run(text(9), 20, temperature=1e4, seed=2)
    assert reply.outcome.drafts.accepted == reply.outcome.drafts.drafted > 12


@pytest.mark.parametrize("kind", ["draft-mtp", "draft-dflash"])
def test_a_stop_id_inside_an_accepted_draft(tiny_model, tmp_path, kind):
    target = tiny_model("qwen3_5", script=SCRIPT)
    pieces = [target.token(piece) for piece in SCRIPT.answer]
    with closing(Driver(target.path, speculation=speculation(tmp_path, target, kind))) as driver:
        stopped = driver.run(text(20), 24, stop_ids=frozenset(pieces[1:2]))
        assert (stopped.outcome.reason, stopped.ids) == ("stop", pieces[:1])
        assert stopped.outcome.drafts.accepted
        after = driver.run(text(20) + pieces[:2] + text(3, 5))
        assert after.resume.cached >= 21
        driver.assert_cold(after)


@pytest.mark.parametrize(("kind", "layers"), [("draft-mtp", 1), ("draft-dflash", 2)])
def test_the_budget_counts_the_head(tiny_model, tmp_path, kind, layers):
    target = tiny_model("qwen3_5", script=None)
    options = speculation(tmp_path, target, kind, scripted=False)
    runner, drafter = load_head(target.path, options.draft_model)
    bare, _ = load_head(target.path, None)
    assert bare.new_cache().head_layers == []
    assert runner.footprint.row_bytes(1) - bare.footprint.row_bytes(1) == layers * 2 * 64 * 4
    saved = mx.load(str(tmp_path / "model.safetensors"))
    assert drafter.weight_bytes == sum(array.nbytes for array in saved.values())


@pytest.mark.parametrize("kind", ["draft-mtp", "draft-dflash"])
def test_a_head_drafts_beside_a_quantized_cache(tiny_model, tmp_path, kind):
    target = tiny_model("qwen3_5", script=SCRIPT)
    head = speculation(tmp_path, target, kind)
    with closing(Driver(target.path, speculation=head, kv_bits=8)) as driver:
        reply = driver.run(text(20), 12)
    assert target.decode(reply.ids) == SCRIPT.answer_text * 3
    assert_partly_accepted(reply)


@pytest.mark.parametrize(("family", "kind"), [("qwen3_5", "draft-mtp"), ("qwen3", "draft-dflash")])
def test_the_disk_keeps_the_state_for_the_same_head_only(
    tiny_model, tmp_path, witness, monkeypatch, family, kind
):
    monkeypatch.setattr(tier, "SETTLE_SECONDS", 0)
    (_, seen), target = witness, tiny_model(family, script=None)
    disk = {"kv_disk_dir": tmp_path / "disk", "kv_cache_min_tokens": 16}
    head, other = (
        speculation(tmp_path / str(seed), target, kind, scripted=False, seed=seed)
        for seed in (0, 1)
    )

    def restart(options):
        seen.clear()
        with closing(Driver(target.path, speculation=options, **disk)) as driver:
            return driver.run(text(30), 3).resume.cached, seen[0][1]

    (_, cold), (cached, loaded) = restart(head), restart(head)
    assert cached == 29
    for actual, expected in zip(loaded, cold, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert restart(other)[0] == 0


@pytest.mark.parametrize("kind", ["draft-mtp", "draft-dflash"])
def test_a_heads_state_needs_only_the_logits_evaluated(tiny_model, tmp_path, kind):
    target = tiny_model("qwen3_5", script=SCRIPT)
    runner, _ = load_head(target.path, speculation(tmp_path, target, kind).draft_model)
    assert not piles_up(runner, streams=2)
