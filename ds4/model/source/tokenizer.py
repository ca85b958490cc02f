"""Loads a model's tokenizer through mlx-lm, so that both tokenize alike."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mlx_lm import utils
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TokenizersBackend

from ds4.chat.tokenizer import CallParser, Tokenizer
from ds4.errors import ModelError
from ds4.model.architectures.deepseek_v4.chat import choose_template
from ds4.model.architectures.deepseek_v4.config import MODEL_TYPE as DEEPSEEK_V4
from ds4.model.source.config import read_json
from ds4.model.source.source import ModelSource

_TEXT_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "chat_template.jinja")


def load_tokenizer(source: ModelSource) -> Tokenizer:
    # The context is checked elsewhere, against the model's own limit.
    options = {"trust_remote_code": source.trusted, "model_max_length": sys.maxsize}
    with _readable_folder(source, _TEXT_FILES) as folder:
        tokenizer = _adapt(utils.load_tokenizer(folder, options), source)
    # transformers makes up an empty vocabulary when the files are missing.
    if "a" not in tokenizer.decode(tokenizer.encode("a")).split():
        raise ModelError(f"{source.path} has no usable tokenizer.json or tokenizer.model")
    return tokenizer


def load_encoder_tokenizer(source: ModelSource) -> Any:
    """transformers' own tokenizer, which knows what to put around a text or a pair."""
    with _readable_folder(source, (*_TEXT_FILES, "vocab.txt")) as folder:
        inner: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=source.trusted)
    if (
        not isinstance(inner, TokenizersBackend)
        or len(inner) <= len(inner.added_tokens_decoder) + 1
    ):
        raise ModelError(f"{source.path} has no usable tokenizer.json")
    return inner


@contextmanager
def _readable_folder(source: ModelSource, texts: tuple[str, ...]) -> Iterator[Path]:
    try:
        with source.clean_folder(texts) as folder:
            yield folder
    except ModelError:
        raise
    except Exception as error:  # The libraries raise every kind, bare Exception among them.
        raise _explain(source, error) from error


def _adapt(wrapper: Any, source: ModelSource) -> Tokenizer:
    inner = wrapper._tokenizer
    if isinstance(inner, TokenizersBackend) and type(inner).__module__.startswith("transformers."):
        # The backend was built from these. They are never read again, and are larger than it.
        for name in ("_vocab", "_merges"):
            vars(inner).pop(name, None)
    # Conversions of vision models may keep the template in their processor's file only.
    if inner.chat_template is None:
        inner.chat_template = source.files["chat_template.json"].get("chat_template")
    if source.config.get("model_type") == DEEPSEEK_V4:
        inner.chat_template = choose_template(inner.chat_template)

    in_python = (
        wrapper._chat_template is not None
        or type(inner).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template
    )
    call_parser = None
    if wrapper.has_tool_calling:
        call_parser = CallParser(
            wrapper.tool_call_start, wrapper.tool_call_end, wrapper.tool_parser
        )
    return Tokenizer(
        inner,
        model_name=source.name,
        renderer=partial(wrapper.apply_chat_template, tokenize=False) if in_python else None,
        call_parser=call_parser,
        named_stops=_named_stops(wrapper, source),
    )


def _named_stops(wrapper: Any, source: ModelSource) -> Iterator[tuple[str, object]]:
    """Each stop token that a file names, by its id if the model has one for it."""
    inner, text_config = wrapper._tokenizer, source.config.get("text_config")
    places = {
        "config.json": source.config.get("eos_token_id"),
        "config.json text_config": (
            text_config.get("eos_token_id") if isinstance(text_config, dict) else None
        ),
        "generation_config.json": source.generation.get("eos_token_id"),
        "tokenizer_config.json": source.files["tokenizer_config.json"].get("eos_token"),
        "special_tokens_map.json": source.files["special_tokens_map.json"].get("eos_token"),
        "mlx-lm": sorted(wrapper.eos_token_ids - {inner.eos_token_id}),
    }
    if not places["tokenizer_config.json"] and not places["special_tokens_map.json"]:
        places["tokenizer"] = inner.eos_token
    for place, value in places.items():
        for stop in value if isinstance(value, list) else [value]:
            stop = stop.get("content") if isinstance(stop, dict) else stop
            if stop is not None:
                yield place, _trained_id(stop, inner, source) if isinstance(stop, str) else stop


def _trained_id(token: str, inner: Any, source: ModelSource) -> int | str:
    """transformers gives an unknown eos_token a new id. Such a token is returned as it is."""
    id: int | None = inner.added_tokens_encoder.get(token) or inner.get_vocab().get(token)
    if id is None:
        return token
    if (
        id < inner.vocab_size
        or str(id) in source.files["tokenizer_config.json"].get("added_tokens_decoder", {})
        or token in source.files["added_tokens.json"]
    ):
        return id
    # The last place to look is large, so it is read only here.
    path = source.path / "tokenizer.json"
    added = read_json(path).get("added_tokens", []) if path.exists() else []
    return id if any(entry.get("content") == token for entry in added) else token


def _explain(source: ModelSource, error: Exception) -> ModelError:
    """The libraries' errors name no file, so this parses the large ones to find a slip."""
    names = (*_TEXT_FILES, "tokenizer.model", "tokenizer_config.json", "config.json")
    suspects = [name for name in names if (source.path / name).exists()]
    for name in {"tokenizer.json", "vocab.json"}.intersection(suspects):
        read_json(source.path / name)
    cause = " ".join(str(error).split()) or type(error).__name__
    if "trust_remote_code" in cause:
        return ModelError(f"{source.path} has a tokenizer that runs only with --trust-remote-code")
    advice = f"check {', '.join(suspects)}" if suspects else "download the model again"
    return ModelError(f"cannot load the tokenizer in {source.path} ({cause}); {advice}")
