"""The tokens that end a turn, gathered from every place that can name one."""

from collections.abc import Sequence
from dataclasses import dataclass

from ds4.chat.tokenizer import Tokenizer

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


def find_stop_ids(tokenizer: Tokenizer, vocabulary: int, turn_ends: Sequence[str]) -> StopIds:
    """`turn_ends` are the tokens with which the template closes a turn."""
    named: dict[str, list[int]] = {}
    warnings = []
    ends = [(_TEMPLATE, tokenizer.token_id(end)) for end in turn_ends]
    for source, id in (*tokenizer.named_stops, *ends):
        if type(id) is not int or not 0 <= id < vocabulary:
            warnings.append(f"{source} names the stop token {id!r}, which the model lacks")
        elif id not in named.setdefault(source, []):
            named[source].append(id)

    ordered = list(dict.fromkeys(id for ids in named.values() for id in ids))
    if _disagree(named):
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


def _disagree(named: dict[str, list[int]]) -> bool:
    """Whether the file that decides for other runtimes lacks a token that ends a turn.

    More tokens in that file are normal, and so is the end of a document in config.json.
    """
    in_files = {id for source, ids in named.items() if source != _TEMPLATE for id in ids}
    deciding = set(named.get("generation_config.json", in_files))
    ends = {*named.get(_TEMPLATE, ()), *named.get("tokenizer_config.json", ())}
    return bool(deciding) and not ends <= deciding
