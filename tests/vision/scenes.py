"""One prompt with two pictures for each tiny model, and what transformers answers to it.

`test_oracle.py` holds `answers.json` to transformers, and rewrites it under DS4_RECORD=1.
"""

import json
from pathlib import Path

import pytest

from tests.support.driving import text
from tests.support.vision import Picture, interleave

ANSWERS = Path(__file__).with_name("answers.json")
REPLY_TOKENS = 10


class Scene:
    def __init__(self, vision_model, variant):
        self.variant = variant
        self.model = vision_model(variant, script=None)
        # The second is longer than Gemma's window, and taller than it is wide.
        self.pictures = Picture(self.model, 1), Picture(self.model, 2, grid=(7, 3))
        self.parts = [text(21), self.pictures[0], text(4, 1), self.pictures[1], text(6, 2)]
        self.prompt = interleave(*self.parts)

    @property
    def answer(self):
        return json.loads(ANSWERS.read_text())[self.variant]

    def assert_right(self, reply, skipped=0):
        """`skipped` tokens of the answer were in the reply's prompt."""
        assert reply.error is None
        assert reply.ids == self.answer["ids"][skipped:]
        assert reply.logprobs == pytest.approx(self.answer["logprobs"][skipped:], abs=1e-3)

    @property
    def decodes(self):
        return [len(picture.decoded_on) for picture in self.pictures]
