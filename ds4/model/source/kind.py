"""Whether a model chats, embeds or reranks, from its small files."""

import re
from pathlib import Path

from ds4.errors import ModelError
from ds4.model.architectures.encoders import bert
from ds4.model.architectures.encoders.network import is_classifier
from ds4.model.library.local_model import Kind
from ds4.model.source.config import read_any_json
from ds4.model.source.source import ModelSource

ENCODER_FILES = [
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    "[0-9]_Dense/model.safetensors",
]
"""What sentence-transformers saves beside a model, as patterns."""


def model_kind(source: ModelSource) -> Kind:
    """Raises ModelError if modules.json is damaged."""
    config, modules = source.config, [name for name, _ in read_modules(source)]
    if is_classifier(config) or "LogitScore" in modules or is_named_qwen3(source, "reranker"):
        return "reranker"
    embeds = (
        modules
        or config.get("model_type") in bert.MODEL_TYPES
        or config.get("use_bidirectional_attention") is True
        or is_named_qwen3(source, "embedding")
    )
    return "embedding" if embeds else "chat"


def is_named_qwen3(source: ModelSource, kind: Kind) -> bool:
    """Copies of these two often have just a chat model's files, so only the name tells."""
    names = source.name
    if source.path.parent.name == "snapshots":
        names += f" {source.path.parent.parent.name}"
    named = re.search(f"qwen3[-_]{kind}", names, re.IGNORECASE)
    return source.config.get("model_type") == "qwen3" and named is not None


def read_modules(source: ModelSource) -> list[tuple[str, Path]]:
    """The class name and the folder of each step in modules.json, if the model has that file."""
    path = source.path / "modules.json"
    if not path.exists():
        return []
    try:
        steps = [(step["type"], Path(step["path"])) for step in read_any_json(path)]
        modules = [(name.rpartition(".")[2], source.path / folder) for name, folder in steps]
    except (TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"{path} is not a list of modules; download it again") from error
    if any(folder.is_absolute() or ".." in folder.parts for _, folder in steps):
        raise ModelError(f"{path} names a folder outside the model's own")
    return modules
