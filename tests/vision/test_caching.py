"""What the cache saves a conversation with images, counted in decodes and runs of the tower."""

import pytest

from ds4.engine import images
from ds4.tokens import ImageRows
from tests.support.driving import text
from tests.support.vision import Picture, interleave
from tests.vision.scenes import REPLY_TOKENS


def test_later_turns_compute_only_what_is_new(scene, serve, monkeypatch):
    monkeypatch.setattr(images, "_MOST_FEATURE_BYTES", 0)
    driver, (first, second) = serve(scene.model.path), scene.pictures
    opening = interleave(*scene.parts[:3])
    driver.run(opening, 1)
    reply = driver.run(scene.prompt, REPLY_TOKENS, marks=[len(opening)])
    scene.assert_right(reply)
    assert reply.resume.cached == len(opening)
    assert (scene.decodes, driver.idle_status().encoded_images) == ([1, 1], 2)

    same_size = Picture(scene.model, 3, second.grid)
    swapped = driver.run(interleave(*scene.parts[:3], same_size, scene.parts[4]))
    assert swapped.resume.cached == len(opening)
    assert swapped.logprobs[0] != pytest.approx(reply.logprobs[0], abs=1e-2)
    assert (len(first.decoded_on), driver.idle_status().encoded_images) == (1, 3)


@pytest.mark.parametrize("keeps_features", [True, False])
def test_a_rebuild_moves_images_up_when_reasoning_is_dropped(
    scene, serve, monkeypatch, keeps_features
):
    if not keeps_features:
        monkeypatch.setattr(images, "_MOST_FEATURE_BYTES", 0)
    driver = serve(scene.model.path, prefill_chunk=16)
    opening, *rest = scene.parts
    turn = driver.run(interleave(opening, text(13, 9), *rest), 2)
    predicted = interleave(*scene.parts[:4], scene.parts[4][:2])
    driver.engine.prefetch(turn.ticket, predicted, [])
    runs = 1 if keeps_features else 2
    assert driver.idle_status().encoded_images == 2 * runs

    reply = driver.run(scene.prompt, REPLY_TOKENS)
    scene.assert_right(reply)
    assert (reply.resume.source, reply.resume.cached) == ("rebuild", len(predicted))
    assert (scene.decodes, driver.idle_status().encoded_images) == ([runs, runs], 2 * runs)


def test_text_that_spells_the_image_token_is_text(scene, serve):
    driver, spelled = serve(scene.model.path), list(scene.prompt.tokens)
    driver.run(scene.prompt, 1)
    reply = driver.run(spelled)
    driver.assert_cold(reply)
    assert reply.resume.cached <= scene.prompt.images[0].start
    assert driver.run(spelled).resume.cached == len(spelled) - 1


def test_keys_are_negative_and_tell_images_and_shapes_apart():
    def keys(digest, grid):
        return ImageRows(start=0, grid=grid, digest=digest, pixels=None).keys()

    assert max(keys(b"a", (64, 64))) < -1
    assert keys(b"a", (2, 3)) == keys(b"a", (2, 3))
    assert len({keys(*each)[0] for each in [(b"a", (2, 3)), (b"b", (2, 3)), (b"a", (3, 2))]}) == 3
