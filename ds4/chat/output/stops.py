"""The tokens that end a turn, gathered from every place that can name one."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds4.chat.tokenizer import Tokenizer
from ds4.errors import ModelError

_TEMPLATE = "chat template"


@dataclass(frozen=True)
class StopId:
    id: int
    text: str
    sources: tuple[str, ...]


@dataclass(frozen=True)
class StopIds:
    tokens: tuple[StopId, ...]
    ids: frozenset[int]
    warnings: tuple[str, ...]


def find_stop_ids(
    folder: Path, tokenizer: Tokenizer, vocabulary: int, turn_ends: Sequence[str]
) -> StopIds:
    """`turn_ends` are the tokens with which the template closes a turn."""
    named: dict[str, list[int]] = {}
    warnings = []
    claims = [*_claims(folder, tokenizer), *((_TEMPLATE, end) for end in turn_ends)]
    for source, claim in claims:
        id = _declared_id(folder, tokenizer, claim) if isinstance(claim, str) else claim
        if type(id) is not int or not 0 <= id < vocabulary:
            warnings.append(f"{source} names the stop token {claim!r}, which the model lacks")
        elif id not in named.setdefault(source, []):
            named[source].append(id)

    ordered = list(dict.fromkeys(id for ids in named.values() for id in ids))
    files = {frozenset(ids) for source, ids in named.items() if source != _TEMPLATE}
    if len(files) > 1 or any(len(ids) < len(ordered) for ids in files):
        listing = "; ".join(
            f"{source} names {', '.join(tokenizer.decode([id]) or str(id) for id in ids)}"
            for source, ids in named.items()
        )
        warnings.append(f"The model's files disagree on stop tokens, so all apply: {listing}")
    if not ordered:
        warnings.append("The model names no stop token, so only a limit ends its replies")
    tokens = tuple(
        StopId(id, tokenizer.decode([id]), tuple(source for source in named if id in named[source]))
        for id in ordered
    )
    return StopIds(tokens, frozenset(ordered), tuple(warnings))


def _claims(folder: Path, tokenizer: Tokenizer) -> Iterator[tuple[str, object]]:
    config = _read(folder / "config.json")
    text_config = config.get("text_config")
    places = {
        "config.json": config.get("eos_token_id"),
        "config.json text_config": (
            text_config.get("eos_token_id") if isinstance(text_config, dict) else None
        ),
        "generation_config.json": _read(folder / "generation_config.json").get("eos_token_id"),
        "tokenizer_config.json": _read(folder / "tokenizer_config.json").get("eos_token"),
        "special_tokens_map.json": _read(folder / "special_tokens_map.json").get("eos_token"),
        "mlx-lm": list(tokenizer.default_stop_ids),
    }
    if not places["tokenizer_config.json"] and not places["special_tokens_map.json"]:
        places["tokenizer"] = tokenizer.named.get("eos_token")
    for source, value in places.items():
        for claim in value if isinstance(value, list) else [value]:
            if claim is not None:
                yield source, claim.get("content") if isinstance(claim, dict) else claim


def _declared_id(folder: Path, tokenizer: Tokenizer, name: str) -> int | None:
    id = tokenizer.token_id(name)
    if id is None or id < tokenizer.base_size:
        return id
    # transformers gives an unknown eos_token a new id, which the model was never trained on.
    if str(id) in _read(folder / "tokenizer_config.json").get("added_tokens_decoder", {}):
        return id
    if name in _read(folder / "added_tokens.json"):
        return id
    added = _read(folder / "tokenizer.json").get("added_tokens", [])
    return id if any(token.get("content") == name for token in added) else None


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    return content if isinstance(content, dict) else {}
