"""A chat format that sees for each family, with the sizes of its published models."""

from dataclasses import replace
from functools import cache

from ds4.chat.conversation import Image, Message
from ds4.chat.format import ChatFormat
from ds4.model.architectures.towers.prompts import find_image_family
from ds4.model.source.source import ModelSource
from tests.chat.vendors import NOW, STAND_INS, VENDORS, Vendor, custom
from tests.support.pictures import noise, saved
from tests.support.templates import vendor_template

_PARTS_ONLY = (
    "{% for m in messages %}{{ m.role | capitalize }}:"
    "{{ '' if m.content[0].type == 'image' else ' ' }}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)
_SMOL = Vendor("trl-idefics3", "<end_of_utterance>")
FAMILIES = {
    "idefics3": (
        _SMOL,
        _PARTS_ONLY,
        "<image> <fake_token_around_image> <global-img>",
        {"vision_config": {"image_size": 512, "patch_size": 16}, "scale_factor": 4},
        {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
    ),
    "qwen3_5": (
        VENDORS["qwen3.5"],
        STAND_INS["qwen3.5"],
        "<|image_pad|> <|vision_start|> <|vision_end|>",
        {"vision_config": {"patch_size": 16, "spatial_merge_size": 2}},
        {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}, "patch_size": 16},
    ),
    "gemma4": (
        VENDORS["gemma4"],
        STAND_INS["gemma4"],
        "<|image|> <|image> <image|>",
        {"vision_config": {"patch_size": 16, "pooling_kernel_size": 3}},
        {"max_soft_tokens": 280},
    ),
}


@cache
def seeing(name, context=None):
    spec, stand_in, tokens, config, processor = FAMILIES[name]
    model = custom(
        vendor_template(spec.file) or stand_in,
        replace(spec, special=f"{spec.special} {tokens}"),
        config={"model_type": name, **config},
        preprocessor_config=processor,
    )
    model.family = find_image_family(ModelSource.read(model.folder), model.tokenizer)
    model.format = ChatFormat(
        model.tokenizer,
        vocabulary=model.vocabulary,
        think=True,
        context=context,
        clock=lambda: NOW,
        vision=model.family,
    )
    return model


def image(seed, size=(96, 64), detail="low"):
    return Image(saved(noise(seed, size)), f"image {seed}", detail)


def said(*parts, role="user", **fields):
    return Message(role, **fields).with_parts(parts)
