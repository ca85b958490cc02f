"""However a prompt with images is computed, the reply is the one that transformers gives."""

import pytest

from ds4.model.architectures.towers import tower
from tests.support.drafts import Oracle, assert_partly_accepted, open_gate
from tests.support.driving import text
from tests.support.vision import VARIANTS, family_of, interleave
from tests.vision.scenes import REPLY_TOKENS, Scene


@pytest.mark.parametrize(
    ("variant", "overlap"),
    [*((each, False) for each in VARIANTS), ("qwen3_5", True)],
    indirect=["overlap"],
)
def test_alone_and_then_in_a_batch_with_text(vision_model, serve, steps, variant, overlap):
    scene = Scene(vision_model, variant)
    driver = serve(scene.model.path, checkpoint_mb=0)
    assert driver.profile.vision == family_of(variant)
    scene.assert_right(driver.run(scene.prompt, REPLY_TOKENS))
    other_prompt = interleave(text(3, 5), scene.pictures[1], text(2, 6))
    other_alone = driver.run(other_prompt)

    steps.clear()
    with driver.paused():
        plain = driver.submit(text(9, 7), 16)
        seeing, other = driver.submit(scene.prompt, REPLY_TOKENS), driver.submit(other_prompt)
    driver.wait(plain, seeing, other)
    assert any(len(spans) == 3 for spans in steps)
    scene.assert_right(seeing)
    assert other.logprobs == pytest.approx(other_alone.logprobs, abs=1e-3)
    # Stock mlx-lm gives this one's truth, so no image's positions have leaked into it.
    driver.assert_cold(plain)


@pytest.mark.parametrize("kernels", ["off", "auto"])
def test_prefill_is_cut_inside_images_where_the_family_allows(scene, serve, kernels):
    driver = serve(scene.model.path, prefill_chunk=8, kernels=kernels, threads=1)
    reply = driver.run(scene.prompt, REPLY_TOKENS)
    scene.assert_right(reply)
    for image in scene.prompt.images:
        is_cut = any(image.start < end < image.end for end in reply.progressed)
        assert is_cut == (scene.variant != "gemma4")


def test_attention_a_head_at_a_time_gives_the_same(scene, serve, monkeypatch):
    monkeypatch.setattr(tower, "_MOST_SCORES", 1)
    scene.assert_right(serve(scene.model.path).run(scene.prompt, REPLY_TOKENS))


def test_a_resume_from_a_mark_inside_an_image(scene, serve):
    driver, inside = serve(scene.model.path), scene.prompt.images[1].start + 5
    driver.run(scene.prompt, 1, marks=[inside])
    # One other key makes the same prompt leave the stored one there.
    keys = list(scene.prompt.keys)
    keys[inside] -= 2
    forked = type(scene.prompt)(scene.prompt.tokens, keys, scene.prompt.images)
    reply = driver.run(forked, REPLY_TOKENS)
    assert (reply.resume.cached == inside) == (scene.variant != "gemma4")
    scene.assert_right(reply)


def test_after_a_restart_nothing_is_decoded_or_encoded(scene, serve, tmp_path):
    first = serve(scene.model.path, kv_disk_dir=tmp_path)
    first.run(scene.prompt, 4)
    first.close()
    second = serve(scene.model.path, kv_disk_dir=tmp_path)
    reply = second.run(interleave(*scene.parts, scene.answer["ids"][:5]), REPLY_TOKENS - 5)
    scene.assert_right(reply, skipped=5)
    assert reply.resume.source == "disk"
    assert scene.decodes == [1, 1]
    status = second.idle_status()
    assert (status.encoded_images, status.weight_bytes) == (0, second.profile.weight_bytes)


def test_with_drafts(scene, serve, monkeypatch, overlap):
    open_gate(monkeypatch)
    Oracle([[*scene.prompt.keys, *scene.answer["ids"]]], period=4).install(monkeypatch)
    reply = serve(scene.model.path).run(scene.prompt, REPLY_TOKENS)
    scene.assert_right(reply)
    assert_partly_accepted(reply)
