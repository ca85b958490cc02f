"""Drafters and penalties around image rows."""

from dataclasses import replace

import numpy as np
import pytest

from ds4.model.architectures.heads.mtp import MtpHead
from ds4.settings import Speculation
from ds4.speculate.speculator import Speculator
from tests.support.drafts import open_gate
from tests.support.driving import text
from tests.support.heads import build_mtp
from tests.support.vision import Picture, interleave
from tests.vision.scenes import REPLY_TOKENS, Scene


def test_a_lookup_stops_copying_at_an_image(vision_model, serve, monkeypatch):
    scene, drafts, draft = Scene(vision_model, "smolvlm"), [], Speculator.draft

    def spy(*arguments):
        drafts.extend(chosen := draft(*arguments))
        return chosen

    open_gate(monkeypatch)
    monkeypatch.setattr(Speculator, "draft", spy)
    driver = serve(scene.model.path, speculation=Speculation())
    prompt = interleave([11, 12, 13, 14, 15], scene.pictures[0], [9, 11, 12])
    driver.run(prompt, 12, logit_bias={13: 100})
    assert list(drafts[0].tokens) == [14, 15]


def test_a_draft_model_reads_the_text_around_images(vision_model, serve, monkeypatch):
    open_gate(monkeypatch)
    scene = Scene(vision_model, "smolvlm")
    speculation = Speculation(types=("auto",), draft_model=str(scene.model.path))
    reply = serve(scene.model.path, speculation=speculation).run(scene.prompt, REPLY_TOKENS)
    scene.assert_right(reply)
    assert reply.outcome.drafts.drafted >= REPLY_TOKENS - 2


def test_the_repetition_penalty_skips_image_rows(vision_model, serve):
    scene = Scene(vision_model, "smolvlm")
    driver, token = serve(scene.model.path), scene.pictures[0].token
    # The head holds this token's logit near -30, which a penalty would multiply.
    options = {"logit_bias": {token: 100}, "repetition_penalty": 50}
    assert driver.run(scene.prompt, 1, **options).ids == [token]
    assert driver.run(list(scene.prompt.tokens), 1, **options).ids != [token]


def test_an_mtp_head_has_its_targets_positions(vision_model, serve, monkeypatch, tmp_path):
    open_gate(monkeypatch)
    scene = Scene(vision_model, "qwen3_5")
    target = replace(scene.model, config=scene.model.config["text_config"])
    head = build_mtp(tmp_path / "head", target, scripted=False)
    # All its rows get the same input, so its keys differ only by their rotation.
    monkeypatch.setattr(MtpHead, "_join", lambda self, embedded, hidden: hidden * 0 + 1)
    keys, draft = [], MtpHead.draft

    def spy(self, cache, *arguments):
        chain = draft(self, cache, *arguments)
        keys.append(np.array(cache[0].keys[0, 0, : cache[0].offset + 1]))
        return chain

    driver = serve(
        scene.model.path, speculation=Speculation(types=("auto",), draft_model=str(head))
    )
    monkeypatch.setattr(MtpHead, "draft", spy)
    scene.assert_right(driver.run(scene.prompt, REPLY_TOKENS))
    keys.clear()
    driver.run(interleave(text(2, 4), Picture(scene.model, 1, (2, 3)), [5, 6]), 4)
    still, turned = keys[0][0], keys[0]
    # The last row is the first that the draft wrote.
    time = [0, 1, 2, 2, 2, 2, 2, 2, 5, 6, 7]
    down = [0, 1, 2, 2, 2, 3, 3, 3, 5, 6, 7]
    across = [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 7]
    for pair, positions in enumerate([time, down, across]):
        rotations = np.exp(1j * np.array(positions) * 100.0 ** (-pair / 8))
        expected = (still[pair] + 1j * still[pair + 8]) * rotations
        assert turned[:, pair] + 1j * turned[:, pair + 8] == pytest.approx(expected, abs=1e-4)
