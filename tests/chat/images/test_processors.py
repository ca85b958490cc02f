"""Tokens and pixels against transformers' processors."""

import numpy as np
import PIL.Image
import pytest
import transformers

from ds4.chat.conversation import Chat, Image
from tests.chat.images.seeing import FAMILIES, said, seeing
from tests.support.oracles import require_torch
from tests.support.pictures import noise, saved

pytestmark = pytest.mark.oracle
SIZES = [(640, 480), (333, 1001), (1025, 513), (50, 50), (1900, 31), (2300, 1300)]
AS_DETAIL = {
    "idefics3": {"low": {"do_image_splitting": False}, "auto": {}},
    "qwen3_5": {
        detail: {"size": {"shortest_edge": 2**16, "longest_edge": rows * 32**2}}
        for detail, rows in (("low", 256), ("auto", 2560), ("high", 4096))
    },
    "gemma4": {"low": {"max_soft_tokens": 70}, "auto": {}, "high": {"max_soft_tokens": 1120}},
}
CASES = [(name, detail) for name, details in AS_DETAIL.items() for detail in details]


def image_processor(name, detail):
    require_torch()
    kind = {"idefics3": "Idefics3", "qwen3_5": "Qwen2VL", "gemma4": "Gemma4"}[name]
    settings = FAMILIES[name][-1] | AS_DETAIL[name][detail]
    return getattr(transformers, f"{kind}ImageProcessorPil")(
        **settings, do_rescale=False, do_normalize=False
    )


def as_patches(name, processor, tiles):
    channels_first = np.stack(tiles).transpose(0, 3, 1, 2)
    if name == "qwen3_5":
        return processor.patchify(channels_first[0], 16, 2, 2)[0]
    if name == "gemma4":
        height, width, _ = tiles[0].shape
        patches = tiles[0].reshape(height // 16, 16, width // 16, 16, 3).swapaxes(1, 2)
        return patches.reshape(-1, 16 * 16 * 3)
    return channels_first


@pytest.mark.parametrize(("name", "detail"), CASES)
def test_pixels_are_equal(name, detail):
    processor = image_processor(name, detail)
    for size in SIZES if detail == "auto" else SIZES[:2]:
        picture = noise(0, size)
        picture.putalpha(noise(1, size).convert("L"))
        chat = Chat((said(Image(saved(picture, compress_level=0), "here", detail)),))
        tiles = [rows.pixels() for rows in seeing(name).format.prompt(chat).images]
        ours, theirs = as_patches(name, processor, tiles), processor([picture])["pixel_values"]
        theirs = np.asarray(theirs if name == "qwen3_5" else theirs[0])
        if name == "gemma4":
            theirs, padding = np.split(theirs, [len(ours)])
            assert not padding.any()
        np.testing.assert_array_equal(ours, theirs, str(size))


def whole_processor(name, detail):
    """Without the video and audio parts, which need more packages."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(seeing(name).folder)
    images = image_processor(name, detail)
    if name == "idefics3":
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=64)
    kind = transformers.Qwen3VLProcessor if name == "qwen3_5" else transformers.Gemma4Processor
    processor = kind.__new__(kind)
    family = seeing(name).family
    processor.image_processor, processor.tokenizer = images, tokenizer
    processor.image_token = family.placeholder
    processor.boi_token, processor.eoi_token = family.markers
    return processor


@pytest.mark.parametrize(("name", "detail"), CASES)
def test_tokens_are_equal(name, detail):
    model, processor = seeing(name), whole_processor(name, detail)
    if "user" not in model.format.images.roles_with_parts:
        pytest.skip("needs the vendor's template, which takes image parts")
    pictures = [PIL.Image.new("RGB", size) for size in SIZES[:3]]
    turns = [
        ("user", [pictures[0], " What is this? "]),
        ("assistant", ["A cat."]),
        ("user", ["And\n", pictures[1], pictures[2], "\nthese?"]),
    ]

    def theirs(part):
        return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}

    def ours(part):
        return part if isinstance(part, str) else Image(saved(part), "here", detail)

    text = processor.tokenizer.apply_chat_template(
        [{"role": role, "content": list(map(theirs, parts))} for role, parts in turns],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=True,
    )
    options = {"return_row_col_info": True} if name == "idefics3" else {}
    inputs = processor.image_processor([pictures], **options)
    first, *rest = text.split(processor.image_token)
    text = first + "".join(processor.replace_image_token(inputs, n) + t for n, t in enumerate(rest))
    chat = Chat(tuple(said(*map(ours, parts), role=role) for role, parts in turns))
    expected = processor.tokenizer.encode(text, add_special_tokens=False)
    assert model.format.prompt(chat).tokens == expected
