"""The parts of a model that a head borrows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ds4.kernels.layers import Layer

UNREADABLE = "heads cannot read models of this architecture"


class MisfitError(Exception):
    """Why a head cannot draft for a target, as a clause in which "it" is the head."""


@dataclass(frozen=True, kw_only=True)
class Target:
    model: Any
    trunk: Any
    """The module that holds the embedding, the layers and the final norm."""
    project: Layer
    """From normed hidden states to logits."""
    width: int
    vocabulary: int
    dtype: mx.Dtype

    @classmethod
    def of(cls, model: Any) -> "Target":
        trunk = _owner(model, lambda module: "embed_tokens" in module and "layers" in module)
        if trunk is None:
            raise MisfitError(UNREADABLE)
        outer = _owner(model, lambda module: "lm_head" in module)
        embedded = trunk.embed_tokens(mx.array([[0]]))
        return cls(
            model=model,
            trunk=trunk,
            project=trunk.embed_tokens.as_linear if outer is None else outer.lm_head,
            width=embedded.shape[-1],
            vocabulary=trunk.embed_tokens.weight.shape[0],
            dtype=embedded.dtype,
        )

    @property
    def depth(self) -> int:
        return len(self.model.layers)

    def check(self, *, width: int, vocabulary: int, depth: int) -> None:
        """Takes the sizes of the model that a head was trained on."""
        for name, expected, actual in (
            ("hidden size", width, self.width),
            ("vocabulary size", vocabulary, self.vocabulary),
            ("layer count", depth, self.depth),
        ):
            if expected != actual:
                raise MisfitError(f"it is for a {name} of {expected!r}, not {actual}")


def _owner(model: Any, owns: Callable[[Any], bool]) -> Any:
    return next(filter(owns, model.modules()), None)
