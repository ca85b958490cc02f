"""Drafts with a Qwen3.5 model's multi-token prediction head."""

import mlx.core as mx
import numpy as np

from ds4.kernels.ops import Ops
from ds4.model.architectures.heads.mtp import MtpHead
from ds4.model.loading import weight_bytes
from ds4.speculate.draft import Draft
from ds4.speculate.drafter import Context, Propose


class MtpDrafter:
    name = "draft-mtp"
    depth = 6
    sequence_bytes = 0

    def __init__(self, head: MtpHead, ops: Ops) -> None:
        self._head = head
        self._ops = ops
        self.weight_bytes = weight_bytes(head)

    def passes(self, depth: int) -> int:
        return depth

    def begin(self) -> Propose:
        return self._propose

    def _propose(self, context: Context, depth: int) -> Draft | None:
        if not context.cache.length:
            return None

        def pick(drafted: int, logits: mx.array) -> mx.array:
            token = self._ops.sample(logits, [context.draw(len(context.tokens) + drafted)])
            # The device works on this token while the next is laid out.
            mx.async_eval(token)
            return token

        layers = context.cache.head_layers
        chain = self._head.draft(layers, context.tokens[-1], depth, pick, context.shift)
        return Draft(np.asarray(chain).tolist())
