"""The towers, and the language models' logits after their rows, against transformers."""

import json
import os

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file

from ds4.model.architectures.towers.loading import find_vision
from ds4.model.architectures.towers.tower import run_until
from ds4.model.forward.images import PromptImages
from ds4.model.forward.span import Span
from ds4.model.source.find import find_model
from ds4.tokens import ImageRows, ModelInput
from tests.support.folders import prepared
from tests.support.oracles import require_oracle, require_torch
from tests.support.trained import download
from tests.support.vision import SMOLVLM, VARIANTS, family_of
from tests.vision.scenes import ANSWERS, REPLY_TOKENS, Scene

pytestmark = pytest.mark.oracle


def load_reference(folder):
    torch, transformers = require_torch(), require_oracle("transformers")
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    weights = load_file(folder / "model.safetensors")
    if "language_model.lm_head.weight" in weights:
        # Real Gemmas tie their heads, so mlx-lm knows only its own name for one.
        weights["lm_head.weight"] = weights.pop("language_model.lm_head.weight")
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return model


def image_inputs(scene):
    """Patches from transformers' own processors, which leave these sizes as they are."""
    torch, transformers = require_torch(), require_oracle("transformers")
    arrays = [picture.array for picture in scene.pictures]
    if family_of(scene.variant) == "smolvlm":
        pixels = torch.tensor(np.stack(arrays) / 127.5 - 1, dtype=torch.float32)
        return {"pixel_values": pixels.permute(0, 3, 1, 2)[None]}
    if family_of(scene.variant) == "qwen3_5":
        halves = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        processor = transformers.Qwen2VLImageProcessorPil(patch_size=8, do_resize=False, **halves)
    else:
        sizes = {"patch_size": 8, "max_soft_tokens": 70}
        processor = transformers.Gemma4ImageProcessorPil(do_resize=False, **sizes)
    inputs = dict(processor(arrays, return_tensors="pt"))
    inputs.pop("num_soft_tokens_per_image", None)
    return inputs


def reference_logits(model, scene, reply):
    torch = require_torch()
    inputs = image_inputs(scene) | {"input_ids": torch.tensor([[*scene.prompt.tokens, *reply]])}
    if scene.variant != "smolvlm":
        is_image = [int(key < 0) for key in (*scene.prompt.keys, *reply)]
        inputs["mm_token_type_ids"] = torch.tensor([is_image])
    with torch.no_grad():
        return model(**inputs, use_cache=False).logits[0]


def own_logits(scene):
    runner = prepared(scene.model.path).runner
    vision = find_vision(find_model(str(scene.model.path), False), runner)
    images = PromptImages(vision.splicing, scene.prompt.images)
    for image in scene.prompt.images:
        images.features[image] = run_until(vision.encode(image.pixels(), image.grid))
    tokens = scene.prompt.tokens
    span = Span(runner.new_cache(), tokens, len(tokens), images=images)
    return np.array(runner.forward([span]).logits.astype(mx.float32))


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_rows_logits_and_the_recorded_answer_are_those_of_transformers(vision_model, variant):
    scene = Scene(vision_model, variant)
    model = load_reference(scene.model.path)
    expected = reference_logits(model, scene, []).numpy()
    assert np.abs(own_logits(scene) - expected).max() < 1e-4 * np.ptp(expected)

    ids, logprobs = [], []
    for _ in range(REPLY_TOKENS):
        row = reference_logits(model, scene, ids)[-1].log_softmax(-1)
        ids.append(int(row.argmax()))
        logprobs.append(round(float(row.max()), 5))
    if os.environ.get("DS4_RECORD") == "1":
        answers = json.loads(ANSWERS.read_text()) | {variant: {"ids": ids, "logprobs": logprobs}}
        lines = (f'  "{name}": {json.dumps(answer)}' for name, answer in answers.items())
        ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    assert scene.answer["ids"] == ids
    assert scene.answer["logprobs"] == pytest.approx(logprobs, abs=2e-4)


@pytest.mark.trained
def test_trained_smolvlm_answers_as_in_transformers(serve):
    torch, transformers = require_torch(), require_oracle("transformers")
    folder = download(SMOLVLM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tile = f"<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"
    tokens = tokenizer.encode(f"<|im_start|>User:{tile}What is this?<end_of_utterance>\nAssistant:")
    pixels = np.full((512, 512, 3), 255, np.uint8)
    pixels[np.hypot(*(np.indices((512, 512)) - 256)) < 150] = (220, 30, 30)
    start = tokens.index(tokenizer.convert_tokens_to_ids("<image>"))
    image = ImageRows(start=start, grid=(8, 8), digest=b"disc", pixels=lambda: pixels)
    reply = serve(folder, kernels="auto", threads=1).run(ModelInput(tokens, images=[image]), 12)
    assert "red" in tokenizer.decode(reply.ids).lower()

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    values = torch.tensor(pixels / 127.5 - 1).float().permute(2, 0, 1)[None, None]
    with torch.no_grad():
        logits = model(torch.tensor([tokens + reply.ids]), pixel_values=values).logits
    expected = logits[0, len(tokens) - 1 :].log_softmax(-1)[range(len(reply.ids)), reply.ids]
    # ds4 runs this model in bfloat16, whose logits near 20 lie 0.125 apart.
    assert reply.logprobs == pytest.approx(expected.tolist(), abs=0.15)
