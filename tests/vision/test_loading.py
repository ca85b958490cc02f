"""Towers as converters save them, and models whose towers ds4 cannot use."""

import re
import shutil

import mlx.core as mx
import pytest
from mlx import nn

from ds4.errors import RequestError
from ds4.model.loading import load_module
from ds4.model.quantize.writing import write_model
from ds4.model.source.find import find_model
from tests.support.driving import text
from tests.support.folders import edit_config
from tests.vision.scenes import REPLY_TOKENS, Scene

MLX_VLM_NAMES = {
    r"^model\.visual": "vision_tower",
    r"^model\.text_model": "language_model",
    r"^model\.(vision_|connector|embed_vision)": r"\1",
}
CONVOLUTIONS = ("patch_embedding.weight", "patch_embed.proj.weight")


def rewrite(scene, folder, change):
    """A copy of the model, with `change(name, array)` giving the tensors in place of each."""
    shutil.copytree(scene.model.path, folder)
    weights = mx.load(str(scene.model.path / "model.safetensors"))
    changed = {new: array for item in weights.items() for new, array in change(*item).items()}
    mx.save_safetensors(str(folder / "model.safetensors"), changed)
    return folder


def as_mlx_vlm(name, array):
    for old, new in MLX_VLM_NAMES.items():
        name = re.sub(old, new, name)
    if name.endswith(CONVOLUTIONS):
        return {name: mx.moveaxis(array, 1, -1)}
    if name.startswith(("vision", "embed_vision", "connector")) and array.ndim == 2:
        names = (name.replace(".weight", f".{part}") for part in ("weight", "scales", "biases"))
        return dict(zip(names, mx.quantize(array, 32, 8), strict=True))
    return {name: array}


def test_a_quantized_tower_under_mlx_vlms_names(scene, serve, tmp_path):
    def rounded(name, array):
        parts = list(as_mlx_vlm(name, array).values())
        return {name: mx.dequantize(*parts, 32, 8) if len(parts) == 3 else array}

    reply = serve(rewrite(scene, tmp_path / "packed", as_mlx_vlm)).run(scene.prompt, 2)
    expected = serve(rewrite(scene, tmp_path / "rounded", rounded)).run(scene.prompt, 2)
    assert reply.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def test_a_copy_quantized_by_ds4_still_sees(scene, serve, tmp_path):
    source = find_model(str(scene.model.path), False)
    module = load_module(source)
    nn.quantize(module, 32, 8)
    write_model(module, source, tmp_path / "copy", lambda done, total: None)
    assert serve(tmp_path / "copy").run(scene.prompt, 1).ids == scene.answer["ids"][:1]


def test_the_models_own_mean_and_deviation_are_used(vision_model, serve, tmp_path):
    scene = Scene(vision_model, "smolvlm")
    folder = shutil.copytree(scene.model.path, tmp_path / "copy")
    (folder / "processor_config.json").write_text('{"image_processor": {"image_std": [-0.5]}}')
    for picture in scene.pictures:
        picture.array = 255 - picture.array
    scene.assert_right(serve(folder).run(scene.prompt, REPLY_TOKENS))


def test_image_positions_reach_a_quantized_cache(vision_model, serve):
    scene = Scene(vision_model, "qwen3_5")
    reply = serve(scene.model.path, kv_bits=8).run(scene.prompt, 3)
    assert reply.logprobs == pytest.approx(scene.answer["logprobs"][:3], abs=0.05)


@pytest.mark.parametrize(
    ("dropped", "architecture", "reason"),
    [
        ("vision|embed_vision", "gemma4", "left out when its weights were converted"),
        ("std_bias", "gemma4", "weights do not fit its config .*std_bias"),
        ("nothing", "gemma4_unified", "cannot use the vision tower of .* 'gemma4_unified'"),
    ],
)
def test_without_a_usable_tower_text_is_served_and_the_reason_given(
    vision_model, serve, tmp_path, dropped, architecture, reason
):
    scene = Scene(vision_model, "gemma4")
    folder = rewrite(scene, tmp_path / "copy", lambda n, a: {} if re.search(dropped, n) else {n: a})
    edit_config(folder, model_type=architecture)
    driver = serve(folder)
    assert driver.profile.vision is None
    reply = driver.submit(scene.prompt)
    driver.wait(reply)
    assert isinstance(reply.error, RequestError)
    assert re.search(reason, str(reply.error))
    driver.assert_cold(driver.run(text(9)))
