"""Runs a model on a fixed text a layer at a time, and compares two such runs."""

import gc
from dataclasses import dataclass
from importlib.resources import files
from itertools import cycle
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.cache import make_prompt_cache

from ds4.chat.conversation import Chat, Message, Role
from ds4.chat.format import ChatFormat
from ds4.kernels.ops import Ops
from ds4.model.architectures.experts import widen_experts
from ds4.model.install_kernels import install_kernels
from ds4.model.patching import intercept

_ROLES: tuple[Role, ...] = ("user", "assistant")
_ROWS = 16


@dataclass(frozen=True)
class Divergence:
    nats: float
    """The Kullback-Leibler divergence from the original's next-token distribution, per token."""
    agreement: float
    """The share of positions at which both models find the same token the likeliest."""
    tokens: int


def fixed_tokens(chats: ChatFormat, name: str) -> list[int]:
    """One of this package's conversations, in the model's own chat template."""
    texts = (files(__package__) / f"{name}.txt").read_text("utf-8").strip().split("\n---\n")
    messages = tuple(map(Message, cycle(_ROLES), [*texts, "Thank you."]))
    return list(chats.prompt(Chat(messages)).tokens)


def streamed_logits(module: nn.Module, tokens: list[int], ops: Ops) -> mx.array:
    """Uses up a module whose weights are lazy: each layer is read, run and then emptied."""
    inside = {id(part) for layer in module.layers for part in layer.modules()}
    for part in module.modules():
        if id(part) not in inside and len(part.modules()) == 1:
            _speed_up(part, ops)
    for layer in module.layers:
        _run_once(layer, ops)
    # A layer's kernels are freed by the collector, which is quick if it skips all older objects.
    # What an earlier run left must go first, or it would be skipped too.
    gc.collect()
    gc.freeze()
    try:
        logits: mx.array = module(mx.array([tokens]), cache=make_prompt_cache(module))[0]
        mx.eval(logits)
    finally:
        gc.unfreeze()
    return logits


def _speed_up(module: nn.Module, ops: Ops) -> None:
    widen_experts(module)
    # Other ops only save launches in a decode step.
    if ops.speeds_up_layers:
        install_kernels(module, ops)


def _run_once(layer: nn.Module, ops: Ops) -> None:
    kind = type(layer)

    def run(_stock: Any, _layer: Any, *args: Any, **kwargs: Any) -> Any:
        # Kernels recognise a layer by its exact class.
        layer.__class__ = kind
        _speed_up(layer, ops)
        output = layer(*args, **kwargs)
        mx.eval(output)
        layer.__class__ = kind
        layer.clear()
        gc.collect()
        mx.clear_cache()
        return output

    intercept(layer, run)


def compare(original: mx.array, copy: mx.array) -> Divergence:
    """Takes logits of [tokens, vocabulary]."""
    nats, agreed, count = 0.0, 0, len(original)
    for start in range(0, count, _ROWS):
        wanted, got = (_log_softmax(logits[start : start + _ROWS]) for logits in (original, copy))
        nats += float((np.exp(wanted) * (wanted - got)).sum())
        agreed += int((wanted.argmax(-1) == got.argmax(-1)).sum())
    return Divergence(max(nats / count, 0.0), agreed / count, count)


def _log_softmax(logits: mx.array) -> Any:
    rows = np.array(logits.astype(mx.float32))
    rows -= rows.max(-1, keepdims=True)
    return rows - np.log(np.exp(rows).sum(-1, keepdims=True))
