"""Images beside other requests, within the memory budget, and when something goes wrong."""

import threading

import pytest

from ds4.engine import images
from ds4.errors import EngineError, RequestError
from ds4.model.architectures.towers.tower import Block
from ds4.model.memory import MB
from tests.support.driving import PATIENCE, text
from tests.support.vision import Picture, interleave
from tests.vision.scenes import REPLY_TOKENS, Scene


@pytest.fixture
def scene(vision_model):
    return Scene(vision_model, "smolvlm")


def test_a_stream_goes_on_while_an_image_is_decoded_and_between_the_towers_layers(
    scene, serve, monkeypatch, overlap
):
    monkeypatch.setattr(images, "SHARED_SECONDS", 0)
    driver, picture = serve(scene.model.path), scene.pictures[0]
    streamed, tokens_at_layers, decode, run = threading.Event(), [], picture.decode, Block.run

    def count(stream):
        if len(stream.tokens) == 3:
            streamed.set()
        return seeing.ended.is_set()

    def spy(*arguments):
        tokens_at_layers.append(len(stream.tokens))
        return run(*arguments)

    monkeypatch.setattr(Block, "run", spy)
    picture.decode = lambda: streamed.wait(PATIENCE) and decode()
    with driver.paused():
        seeing = driver.submit(interleave(*scene.parts), REPLY_TOKENS)
        stream = driver.submit(text(5, 3), 2000, on_token=count)
    driver.wait(seeing, stream)
    scene.assert_right(seeing)
    assert len(set(tokens_at_layers)) == 4
    assert "ds4-engine" not in picture.decoded_on


def test_requests_with_the_same_image_encode_it_once(scene, serve):
    driver = serve(scene.model.path)
    with driver.paused():
        replies = [driver.submit(interleave(text(4, n), scene.pictures[0], [5])) for n in range(3)]
    driver.wait(*replies)
    assert [len(reply.tokens) for reply in replies] == [6] * 3
    assert (scene.decodes[0], driver.idle_status().encoded_images) == (1, 1)


def test_a_bad_image_fails_its_own_request_only(scene, serve):
    def refuse():
        raise RequestError("the third image is damaged")

    driver, damaged, misshapen = serve(scene.model.path), *(Picture(scene.model, n) for n in (3, 4))
    damaged.decode, misshapen.array = refuse, misshapen.array[:-16]
    with driver.paused():
        prompts = [
            interleave([7], scene.pictures[0], [8], bad, [9]) for bad in (damaged, misshapen)
        ]
        replies = [driver.submit(prompt, REPLY_TOKENS) for prompt in (*prompts, scene.prompt)]
    driver.wait(*replies)
    assert (str(replies[0].error), replies[0].resume) == ("the third image is damaged", None)
    assert isinstance(replies[1].error, EngineError)
    scene.assert_right(replies[2])


def test_a_cancelled_request_stops_the_tower(scene, serve, monkeypatch):
    monkeypatch.setattr(images, "SHARED_SECONDS", 0)
    driver, run = serve(scene.model.path), Block.run

    def hang_up(*arguments):
        driver.engine.release(reply.ticket)
        return run(*arguments)

    monkeypatch.setattr(Block, "run", hang_up)
    with driver.paused():
        reply = driver.submit(scene.prompt)
    driver.wait(reply)
    assert (reply.outcome.reason, driver.idle_status().encoded_images) == ("cancelled", 0)


def test_a_preempted_reply_goes_on_at_its_shifted_positions(vision_model, serve):
    scene = Scene(vision_model, "qwen3_5")
    driver = serve(scene.model.path, checkpoint_mb=0)

    def preempt(reply):
        if len(reply.tokens) == 4:
            driver.engine._mail.put(evict)

    def evict(loop):
        (sequence,) = loop.scheduler.running
        sequence.in_flight = False
        assert loop.scheduler._preempt(sequence)

    scene.assert_right(driver.run(scene.prompt, REPLY_TOKENS, on_token=preempt))
    status = driver.idle_status()
    assert status.forwarded_tokens > 2 * len(scene.prompt)
    assert (scene.decodes, status.encoded_images) == ([1, 1], 2)


def test_the_tower_takes_its_memory_at_the_first_image(scene, serve):
    driver = serve(scene.model.path, memory_mb=8)
    driver.run(text(9))
    before = driver.idle_status()
    assert before.weight_bytes == driver.profile.weight_bytes
    driver.run(scene.prompt)
    after = driver.idle_status()
    assert after.weight_bytes - before.weight_bytes > driver.loop._images._vision.weight_bytes
    assert after.budget_bytes == before.budget_bytes == 8 * MB


def test_a_tower_that_does_not_fit_is_refused_and_text_is_still_served(scene, serve):
    driver = serve(scene.model.path, memory_mb=8)
    driver.loop._images._tower_bytes = 8 * MB
    reply = driver.submit(scene.prompt)
    driver.wait(reply)
    assert isinstance(reply.error, RequestError)
    assert "--memory-mb" in str(reply.error)
    driver.assert_cold(driver.run(text(9)))


def test_a_reply_that_began_before_the_first_image_ends_where_the_tower_leaves_room(scene, serve):
    driver = serve(scene.model.path)
    context = driver.loop._images.context = len(scene.prompt) + REPLY_TOKENS
    with driver.paused():
        stream, seeing = driver.submit(text(5, 3), 2000), driver.submit(scene.prompt, REPLY_TOKENS)
    driver.wait(stream, seeing)
    scene.assert_right(seeing)
    assert len(stream.tokens) == context - 5
