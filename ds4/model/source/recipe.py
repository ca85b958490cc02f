"""What an encoder's files say besides its network: pooling, heads, prompts and length.

The files are those of sentence-transformers. What they leave open is an error, since a vector
from the wrong pooling looks as good as a right one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ds4.errors import ModelError
from ds4.model.architectures.encoders import bert
from ds4.model.architectures.encoders.network import is_classifier
from ds4.model.library.local_model import Kind
from ds4.model.source.config import positive, read_json
from ds4.model.source.kind import model_kind, read_modules
from ds4.model.source.source import ModelSource
from ds4.settings import Pooling

_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""The older form of `pooling_mode`. Several modes are concatenated in this order."""


@dataclass(frozen=True)
class Dense:
    weights: Path
    tanh: bool


@dataclass(frozen=True, kw_only=True)
class Recipe:
    kind: Kind
    max_tokens: int | None
    lowercase: bool
    prompts: Mapping[str, str]
    default_prompt: str
    template_options: Mapping[str, Any]
    pooling: tuple[str, ...] = ()
    pools_prompt: bool = True
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    sigmoid: bool = False
    """Whether a reranker's score is the sigmoid of its logit."""
    answers: tuple[int, int | None] | None = None
    """The ids of yes and no, for a reranker that is a language model."""


def read_recipe(source: ModelSource, pooling: Pooling | None = None) -> Recipe:
    """`pooling` replaces an embedding model's own, whose files need then not be there."""
    own = _optional(source.path / "sentence_bert_config.json")
    general = _optional(source.path / "config_sentence_transformers.json")
    prompts = {name: text or "" for name, text in (general.get("prompts") or {}).items()}
    default = general.get("default_prompt_name")
    if default is not None and default not in prompts:
        raise ModelError(f"{source.name} names the default prompt {default!r}, but lacks its text")
    if (length := own.get("max_seq_length")) is not None and type(length) not in (int, float):
        path = source.path / "sentence_bert_config.json"
        raise ModelError(f"{path}: max_seq_length must be a number, not {length!r}")
    # tokenizer.json has a length too, but that is left over from training.
    stated = own.get("max_seq_length") or source.files["tokenizer_config.json"].get(
        "model_max_length"
    )
    recipe = Recipe(
        kind=model_kind(source),
        max_tokens=int(positive(stated)) or None,
        lowercase=bool(own.get("do_lower_case")),
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        template_options=(own.get("processing_kwargs") or {}).get("chat_template") or {},
    )
    if recipe.kind == "reranker":
        if pooling:
            raise ModelError(f"--pooling is for embedding models, and {source.name} is not one")
        return _with_scoring(recipe, source, general)
    if "message" in (own.get("modality_config") or {}):
        raise ModelError(f"{source.name} embeds through a chat template, which ds4 does not do")
    if pooling:
        recipe = replace(recipe, pooling=("lasttoken" if pooling == "last" else pooling,))
    return _with_modules(recipe, source)


def _with_modules(recipe: Recipe, source: ModelSource) -> Recipe:
    modules = [module for module in read_modules(source) if module[0] != "Dropout"]
    if not modules:
        # EmbeddingGemma also has dense heads, which no pooling can stand in for.
        has_heads = source.config.get("model_type") == "gemma3_text"
        if has_heads or not recipe.pooling:
            raise _missing(source.path / "modules.json", is_pooling=not has_heads)
        return replace(recipe, normalize=True)
    names = [name for name, _ in modules]
    dense = [_dense(folder) for name, folder in modules if name == "Dense"]
    normalize = names[-1] == "Normalize"
    if names != ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalize]:
        raise ModelError(
            f"{source.path / 'modules.json'} lists {', '.join(names)}; "
            "ds4 runs Transformer and Pooling, then any Dense, and then Normalize"
        )
    path = modules[1][1] / "config.json"
    if not (recipe.pooling or path.exists()):
        raise _missing(path, is_pooling=True)
    pooling = _optional(path)
    modes = (
        [*recipe.pooling]
        or pooling.get("pooling_mode")
        or [mode for flag, mode in _POOLING_FLAGS.items() if pooling.get(flag)]
    )
    modes = tuple(modes) if isinstance(modes, list) else (modes,)
    if not modes or not all(mode in _POOLING_FLAGS.values() for mode in modes):
        raise ModelError(f"{path} must name a pooling from {', '.join(_POOLING_FLAGS.values())}")
    return replace(
        recipe,
        pooling=modes,
        pools_prompt=pooling.get("include_prompt", True),
        dense=tuple(dense),
        normalize=normalize,
    )


def _dense(folder: Path) -> Dense:
    path = _required(folder / "config.json")
    config = read_json(path)
    if config.get("use_residual"):
        raise ModelError(f"{path} asks for a residual connection, which ds4 does not run")
    tanh = _uses(config.get("activation_function"), "Tanh", path)
    return Dense(_required(folder / "model.safetensors"), tanh)


def _with_scoring(recipe: Recipe, source: ModelSource, general: dict[str, Any]) -> Recipe:
    config = source.config
    labels = len(config.get("id2label") or ()) or config.get("num_labels", 1)
    if is_classifier(config) and labels != 1:
        raise ModelError(f"{source.name} is a classifier with {labels} labels; a reranker has one")
    activation = (
        general.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    answers = None
    for name, folder in read_modules(source):
        if name == "LogitScore":
            ids = read_json(_required(folder / "config.json"))
            answers = ids["true_token_id"], ids.get("false_token_id")
    return replace(
        recipe,
        pooling=("cls" if config.get("model_type") in bert.MODEL_TYPES else "lasttoken",),
        sigmoid=_uses(activation, "Sigmoid", source.path),
        answers=answers,
    )


def _uses(activation: object, default: str, place: Path) -> bool:
    """Whether a torch class's name means `default`, as no name does, and not the identity."""
    name = str(activation or default).rpartition(".")[2]
    if name not in (default, "Identity"):
        raise ModelError(f"{place} asks for the activation {name}; ds4 has {default} and Identity")
    return name == default


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _required(path: Path) -> Path:
    if not path.exists():
        raise _missing(path)
    return path


def _missing(path: Path, is_pooling: bool = False) -> ModelError:
    naming = ", or take the pooling from its card and give it as --pooling or in config.toml"
    return ModelError(
        f"{path} is missing, so it is not known how this model pools or scores. Conversions often "
        "leave it out: use the original model, or copy its modules.json and numbered folders"
        + (naming if is_pooling else "")
    )
