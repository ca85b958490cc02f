"""Reads a model's text files, and interprets its config.json."""

import json
from pathlib import Path
from typing import Any, Literal

from ds4.errors import ModelError
from ds4.model.architectures.classes import ENCODERS, model_classes

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "max_seq_length",
    "seq_length",
    "n_ctx",
    "context_length",
    "model_max_length",
)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise ModelError(f"{path} is not UTF-8 ({error}); save it as UTF-8") from error


def read_any_json(path: Path) -> Any:
    try:
        # From bytes, json finds the encoding itself and skips a byte order mark.
        return json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ModelError(
            f"{path} is not valid JSON ({error}); repair it or download it again"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    value = read_any_json(path)
    if not isinstance(value, dict):
        raise ModelError(f"{path} is not a JSON object; repair it or download it again")
    return value


def check_config(config: dict[str, Any], folder: Path, trusted: bool) -> None:
    """Raises unless the folder's config.json describes a model or a draft head that can run."""
    path = folder / "config.json"
    if not path.exists():
        raise ModelError(f"{path} is missing; copy it from where the weights came from")
    if head_kind(config):
        return
    architecture = config.get("model_type")
    if (code := config.get("model_file")) is not None:
        if not trusted:
            raise ModelError(
                f"{path} asks to run the model's own code, {code!r}; "
                "pass --trust-remote-code if you trust it"
            )
        if not (folder / str(code)).is_file():
            raise ModelError(f"{path} names {code!r}, which is missing; download it again")
    elif not isinstance(architecture, str):
        raise ModelError(f"{path} names no model_type; use a model in Hugging Face or MLX format")
    elif architecture not in ENCODERS:
        try:
            model_classes(config)
        except (ValueError, TypeError, AttributeError) as error:
            raise ModelError(
                f"{path} names the architecture {architecture!r}, which mlx-lm does not support; "
                "choose another model or upgrade ds4"
            ) from error


def head_kind(config: dict[str, Any]) -> Literal["mtp", "dflash"] | None:
    """Which kind of draft head the config describes, if it is not a whole model's."""
    if "dflash_config" in config:
        return "dflash"
    return "mtp" if config.get("model_type") == "qwen3_5_mtp" else None


def context_length(config: dict[str, Any]) -> int | None:
    """The longest sequence that the model is made for, if the config says."""
    for section in (*map(config.get, _TEXT_SECTIONS), config):
        if not isinstance(section, dict):
            continue
        for key in _CONTEXT_KEYS:
            if length := positive(section.get(key)):
                return int(max(length, _yarn_length(section)))
    return None


def _yarn_length(section: dict[str, Any]) -> float:
    # Qwen's model cards have users add YaRN to the config and leave the old limit in place.
    rope = section.get("rope_scaling") or section.get("rope_parameters")
    if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type")) != "yarn":
        return 0
    return positive(rope.get("original_max_position_embeddings")) * positive(rope.get("factor"))


def positive(value: Any) -> float:
    """The value if it is a plausible size, else 0. Some configs write "no limit" as -1 or 1e30."""
    return value if type(value) in (int, float) and 0 < value < 2**31 else 0
