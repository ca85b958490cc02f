"""Measures the seconds that SmolVLM's tower takes for one tile, beside transformers.

Run it with `uv run --group oracle python -m scripts.performance.image_tile`. It exits with status 1
if ds4 is slower than the faster of transformers' float32 and bfloat16.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from transformers import AutoModelForImageTextToText

from ds4.model.architectures.towers.loading import find_vision
from ds4.model.architectures.towers.tower import run_until
from ds4.model.prepare import prepare_model
from ds4.model.source.find import find_model
from ds4.settings import Settings

_LEAST_RATIO = 1.0
_TOLERANCE = 0.05
"""For the features' error relative to their size. ds4 keeps them in bfloat16 between layers."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    source = find_model(options.model, trusted=False)
    runner = prepare_model(source, Settings(threads=options.threads)).runner
    vision = find_vision(source, runner)
    if isinstance(vision, str):
        sys.exit(f"{source.name} cannot see images: {vision}")
    sizes = source.config["vision_config"]
    side = sizes["image_size"] // sizes["patch_size"] // source.config["scale_factor"]
    pixels = _tile(sizes["image_size"])

    def ours() -> Any:
        features = run_until(vision.encode(pixels, (side, side)))
        assert features is not None
        return np.array(features.astype(mx.float32))

    sides: dict[str, Callable[[], Any]] = {f"ds4 ({runner.ops.name})": ours}
    for dtype in ("float32", "bfloat16"):
        peer = AutoModelForImageTextToText.from_pretrained(source.path, dtype=dtype).model
        sides[f"transformers in {dtype}"] = partial(_peer_features, peer, pixels)
    features = [encode() for encode in sides.values()]
    errors = [np.linalg.norm(each - features[1]) / np.linalg.norm(features[1]) for each in features]
    if errors[0] > _TOLERANCE:
        sys.exit(f"ds4's features differ from those of float32 by {errors[0]:.1%}")

    seconds = np.empty((options.repeats, len(sides), 2))
    for repeat, index in np.ndindex(*seconds.shape[:2]):
        began = time.perf_counter(), time.process_time()
        [*sides.values()][index]()
        seconds[repeat, index] = np.subtract((time.perf_counter(), time.process_time()), began)
    medians = np.median(seconds, axis=0)
    for name, (wall, cpu), error in zip(sides, medians, errors, strict=True):
        print(f"{name}: {wall:.2f} s a tile, {cpu:.2f} s of CPU; {error:.1%} from float32")
    ratio, cpu_ratio = medians[1:].min(axis=0) / medians[0]
    print(
        f"Speed on {options.threads} threads: {ratio:.2f} of transformers' best, {cpu_ratio:.2f} "
        f"by CPU time. Target {_LEAST_RATIO}: {'met' if ratio >= _LEAST_RATIO else 'MISSED'}"
    )
    sys.exit(bool(ratio < _LEAST_RATIO))


def _tile(size: int) -> Any:
    """A red disc on a ramp of greys."""
    down, across = np.indices((size, size)) / size
    pixels = np.repeat(255 * across[..., None], 3, axis=2).astype(np.uint8)
    pixels[np.hypot(down - 0.5, across - 0.5) < 0.3] = (220, 30, 30)
    return pixels


def _peer_features(peer: Any, pixels: Any) -> Any:
    values = torch.tensor(pixels / 127.5 - 1).permute(2, 0, 1)[None].to(peer.dtype)
    with torch.inference_mode():
        return peer.connector(peer.vision_model(values).last_hidden_state)[0].float().numpy()


if __name__ == "__main__":
    main()
