"""Applies a LoRA, DoRA or full fine-tune that mlx-lm has saved."""

import hashlib
import json
import tempfile
import textwrap
from pathlib import Path

from mlx import nn
from mlx.utils import tree_unflatten

from ds4.errors import ModelError
from ds4.model.source.config import read_json
from ds4.model.source.weight_files import check_whole

CONFIG = "adapter_config.json"
WEIGHTS = "adapters.safetensors"


def find_adapter(path: Path) -> Path:
    """The adapter's folder, checked. `path` may also be one of its two files."""
    folder = path.parent if path.name in (CONFIG, WEIGHTS) else path
    config = read_json(folder / CONFIG)
    if "peft_type" in config:
        raise ModelError(
            f"{folder} holds a PEFT adapter, and --adapter reads mlx-lm's format; "
            "merge it into its base model with PEFT's merge_and_unload"
        )
    check_whole(folder / WEIGHTS)
    return folder


def adapter_identity(path: Path) -> str:
    """A hash of all that the adapter's files hold."""
    folder = find_adapter(path)
    with (folder / WEIGHTS).open("rb") as weights:
        content = hashlib.file_digest(weights, "sha256")
    content.update(json.dumps(read_json(folder / CONFIG), sort_keys=True).encode())
    return content.hexdigest()


def apply_adapter(module: nn.Module, path: Path, name: str) -> None:
    """Changes `module`, the model called `name`. Its weights stay lazy.

    An update is merged into a dense matrix, which then costs nothing to run. It stays beside a
    quantized one, because rounding the sum to a few bits would erase most of it.
    """
    # This imports all of mlx-lm's trainer, which a server without an adapter should not hold.
    from mlx_lm.tuner.utils import load_adapters

    folder = find_adapter(path)
    try:
        with tempfile.TemporaryDirectory(prefix="ds4-") as clean:
            # mlx-lm reads only plain UTF-8.
            Path(clean, CONFIG).write_text(json.dumps(read_json(folder / CONFIG)))
            Path(clean, WEIGHTS).symlink_to((folder / WEIGHTS).absolute())
            load_adapters(module, clean)
    except (ValueError, KeyError, AttributeError, TypeError, IndexError) as error:
        detail = textwrap.shorten(str(error).replace(clean, str(folder)), 300, placeholder=" ...")
        raise ModelError(
            f"the adapter in {folder} does not fit {name} ({detail}); "
            f"check {CONFIG}, and use the model that it was trained on"
        ) from error
    for place, part in module.named_modules():
        if "lora_a" in part and not any("scales" in inner for inner in part.modules()):
            module.update_modules(tree_unflatten([(place, part.fuse())]))
    # New layers start in training mode, with dropout on.
    module.eval()
