"""Loads a model's tokenizer through mlx-lm, so that both tokenize alike."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

from mlx_lm import utils
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from ds4.chat.tokenizer import CallParser, Tokenizer
from ds4.errors import ModelError
from ds4.model.architectures.deepseek_v4.chat import choose_template
from ds4.model.architectures.deepseek_v4.config import MODEL_TYPE as DEEPSEEK_V4
from ds4.model.source.config import read_json


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Tokenizer:
    # mlx-lm would take a missing folder for a hub name.
    if not folder.is_dir():
        raise ModelError(f"{folder} is not a folder")
    try:
        # The context is checked elsewhere, against the model's own limit.
        options = {"trust_remote_code": trust_remote_code, "model_max_length": sys.maxsize}
        tokenizer = _adapt(utils.load_tokenizer(folder, options), folder)
    except Exception as error:  # The libraries raise every kind, bare Exception among them.
        raise ModelError(f"cannot load the tokenizer in {folder}: {_cause(error)}") from error
    # transformers makes up an empty vocabulary when the files are missing.
    if "a" not in tokenizer.decode(tokenizer.encode("a")).split():
        raise ModelError(f"{folder} has no usable tokenizer.json or tokenizer.model")
    return tokenizer


def _adapt(wrapper: Any, folder: Path) -> Tokenizer:
    inner = wrapper._tokenizer
    if isinstance(inner, TokenizersBackend) and type(inner).__module__.startswith("transformers."):
        # What the backend was built from is never read again, and is larger than the backend.
        for name in ("_vocab", "_merges"):
            vars(inner).pop(name, None)
    # Conversions of vision models may keep the template in their processor's file only.
    processor_file = folder / "chat_template.json"
    if inner.chat_template is None and processor_file.is_file():
        inner.chat_template = json.loads(processor_file.read_bytes()).get("chat_template")
    config_file = folder / "config.json"
    if config_file.is_file() and read_json(config_file).get("model_type") == DEEPSEEK_V4:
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
        renderer=partial(wrapper.apply_chat_template, tokenize=False) if in_python else None,
        call_parser=call_parser,
        default_stop_ids=sorted(wrapper.eos_token_ids - {inner.eos_token_id}),
    )


def _cause(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it needs the model's own code, which runs only with --trust-remote-code"
    return " ".join(str(error).split()) or type(error).__name__
