"""A DFlash drafter's config.json."""

from dataclasses import dataclass, fields
from typing import Any

from ds4.model.architectures.heads.target import MisfitError

_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True, kw_only=True)
class DFlashConfig:
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    vocab_size: int
    max_position_embeddings: int
    num_target_layers: int
    target_layer_ids: list[int]
    mask_token_id: int
    block_size: int = 16
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    layer_types: list[str] | None = None
    sliding_window: int | None = None
    is_causal: bool | None = None
    """Whether attention within the block is causal. By default it is only in sliding layers."""
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float | None = None
    # Only DFlash 2 has these.
    conv_kernel_size: int = 0
    conv_group_size: int = 0
    selector_rank: int = 0
    selector_top_k: int = 0

    @classmethod
    def read(cls, config: dict[str, Any]) -> "DFlashConfig":
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        flat = rope | config | config["dflash_config"] | {"rope_scaling": rope or None}
        flat.setdefault("is_causal", flat.get("causal"))
        names = (field.name for field in fields(cls))
        return cls(**{name: flat[name] for name in names if flat.get(name) is not None})

    def __post_init__(self) -> None:
        if self.block_size < 2:
            raise MisfitError(f"its block_size of {self.block_size} leaves no room for a draft")
        if not 0 <= self.mask_token_id < self.vocab_size:
            raise MisfitError(f"its mask token, {self.mask_token_id}, is not in the vocabulary")
        taps = self.target_layer_ids
        if not taps or not set(taps) <= set(range(self.num_target_layers)):
            raise MisfitError(f"it reads layers {taps} of a model with {self.num_target_layers}")

    def windows(self) -> list[int | None]:
        """How many keys a row of each layer sees, its own included."""
        kinds = self.layer_types or [_FULL] * self.num_hidden_layers
        if len(kinds) != self.num_hidden_layers or not set(kinds) <= {_FULL, _SLIDING}:
            raise MisfitError(f"its layer_types must name {_FULL} or {_SLIDING} for each layer")
        if _SLIDING in kinds and not self.sliding_window:
            raise MisfitError("it has sliding layers and no sliding_window")
        return [self.sliding_window if kind == _SLIDING else None for kind in kinds]
