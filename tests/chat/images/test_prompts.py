"""Images in prompts: their rows, their keys, and what is decoded."""

from dataclasses import replace

import pytest

from ds4.chat.conversation import Chat, Image, Message, Tool, ToolCall
from ds4.chat.images.placement import MAX_IMAGES
from ds4.errors import RequestError
from ds4.tokens import ModelInput, common_prefix
from tests.chat.images.seeing import FAMILIES, image, said, seeing

pytestmark = pytest.mark.parametrize("name", FAMILIES)
REPLY = Message("assistant", "A cat.", "Whiskers, and a tail.")
CALL = Message("assistant", "", "I should look.", (ToolCall("call00001", "look", "{}"),))
TOOLS = (Tool("look", "Takes a screenshot."),)


def keys(prompt):
    return ModelInput.copy_of(prompt.model_input()).keys


def prompt_of(name, *messages, **fields):
    """Checks that the placeholders are exactly the images' rows."""
    format = seeing(name).format
    prompt = format.prompt(Chat(messages, **fields))
    rows = [row for each in prompt.images for row in range(each.start, each.end)]
    assert rows == [n for n, id in enumerate(prompt.tokens) if id == format.images.placeholder_id]
    assert format.count(Chat(messages, **fields)) == len(prompt.tokens)
    return prompt


def digests(name, *images):
    return [prompt_of(name, said(each)).images[0].digest for each in images]


def test_images_of_every_role_keep_their_order(name):
    images = [image(seed) for seed in range(6)]
    prompt = prompt_of(
        name,
        said("Rules", images[0], role="system"),
        said("One", images[1], "Two", images[2]),
        said("Mine", images[3], role="assistant", reasoning="Long ago."),
        said("Look"),
        CALL,
        said("Shot", images[4], role="tool", tool_call_id="call00001"),
        said(images[5]),
        tools=TOOLS,
    )
    assert [rows.digest for rows in prompt.images] == digests(name, *images)
    texts = prompt.text.split(seeing(name).family.placeholder)
    words = ["Rules", "One", "Two", "Mine", "Shot"]
    assert len(texts) == 7
    assert all(word in text for word, text in zip(words, texts, strict=False))


def test_a_continued_reply_keeps_its_image(name):
    written = said("See", image(1), "which is", role="assistant")
    prompt = prompt_of(name, said("Draw"), written, continue_last=True)
    assert (len(prompt.images), prompt.text.endswith("which is")) == (1, True)


def test_text_that_spells_an_image_stays_text(name):
    family = seeing(name).family
    spelled = "".join((family.in_template, *family.markers, "\ufdd0-1*5\ufdd1"))
    prompt = prompt_of(name, said(spelled, image(1), spelled))
    assert len(prompt.images) == 1
    assert seeing(name).format.decode(prompt.tokens).count(spelled) == 2
    assert not prompt_of(name, said(spelled)).images


def test_keys_tell_images_and_details_apart(name):
    def keys_with(last):
        return keys(prompt_of(name, said(image(1), "This"), REPLY, said("And", last)))

    big = (700, 600)
    start = prompt_of(name, said(image(1), "This"), REPLY, said("And", image(2, big))).images[1]
    first = keys_with(image(2, big))
    assert keys_with(image(2, big)) == first
    assert common_prefix(first, other := keys_with(image(3, big))) == start.start
    assert len(other) == len(first)
    assert common_prefix(first, detailed := keys_with(image(2, big, "high"))) <= start.start
    assert len(detailed) > len(first)


def test_each_tile_has_its_own_keys_and_one_decode_serves_all(name, decoded):
    prompt = prompt_of(name, said(image(40, (90, 20), "auto")))
    side = {"idefics3": 64, "qwen3_5": 32, "gemma4": 48}[name]
    for rows in prompt.images:
        assert rows.pixels().shape == (rows.grid[0] * side, rows.grid[1] * side, 3)
    assert len({rows.digest for rows in prompt.images}) == (5 if name == "idefics3" else 1)
    assert len(decoded) == 1


def test_the_predicted_prompt_has_the_next_ones_keys(name):
    format = seeing(name).format
    looked = (said(image(1), "What?"), CALL, said(image(2), role="tool", tool_call_id="call00001"))
    before = prompt_of(name, *looked, tools=TOOLS)
    predicted = format.next_prefix(before.chat, REPLY)
    assert [rows.digest for rows in predicted.images] == [rows.digest for rows in before.images]
    for message in (said("Why?"), said(image(3), "And this?")):
        after = prompt_of(name, *looked, replace(REPLY, reasoning=None), message, tools=TOOLS)
        # SmolVLM's template leaves out the space after "User:" if an image follows.
        lost = name == "idefics3" and bool(message.images)
        assert common_prefix(keys(after), keys(predicted)) >= len(predicted.tokens) - lost
    if name != "idefics3":  # The reasoning before the second image is gone.
        assert predicted.images[1].start < before.images[1].start


def test_only_new_images_are_decoded(name, decoded):
    old, new = image(50), image(51)
    format, chat = seeing(name).format, Chat((said(old), REPLY, said(new)))
    format.count(chat)
    assert decoded == []
    prompt = format.prompt(chat)
    format.next_prefix(prompt.chat, REPLY)
    format.prompt(chat)
    assert format.message_at(chat, prompt.images[1].start + 1) == 2
    assert decoded == [new.source]


def test_a_damaged_image_is_named(name):
    cut = Image(image(1).source[:5000], "there")
    with pytest.raises(RequestError, match="there: the image is damaged"):
        prompt_of(name, said(image(2), cut))
    with pytest.raises(RequestError, match="there: the image is damaged"):
        prompt_of(name, said(cut), REPLY, said("Well?")).images[0].pixels()


def test_dropped_turns_take_their_images_along(name):
    images = [image(seed) for seed in range(20)]
    turns = [message for each in images for message in (said(each, "This"), REPLY)][:-1]
    prompt = seeing(name, 1000).format.prompt(Chat(tuple(turns), truncate=True))
    assert 1 < len(prompt.images) < 20
    assert len(prompt.tokens) < 1000
    assert keys(prompt) == keys(prompt_of(name, *turns[1 - 2 * len(prompt.images) :]))


def test_too_many_images_are_refused_unread(name):
    with pytest.raises(RequestError, match=f"1001 images > {MAX_IMAGES} maximum"):
        prompt_of(name, said(*[Image(b"", "unread")] * 1001))


@pytest.mark.parametrize("size", [(6000, 4000), (65_535, 1), (1, 65_535), (1, 1)])
def test_any_shape_takes_a_bounded_number_of_rows(name, size):
    low, usual, high = (seeing(name).family.layout(size, d) for d in ("low", "auto", "high"))
    assert 0 < low.placeholders <= usual.placeholders <= high.placeholders <= 4096
    assert low.placeholders <= 256
