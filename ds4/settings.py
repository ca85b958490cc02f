"""How a model is loaded and run. The commands' flags map one to one onto these fields."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from ds4.errors import Ds4Error

SpecType = Literal[
    "auto",
    "none",
    "ngram-simple",
    "ngram-map-k",
    "ngram-map-k4v",
    "ngram-mod",
    "draft-model",
    "draft-mtp",
    "draft-dflash",
]

Pooling = Literal["mean", "cls", "last", "max"]

Parallel = Literal["auto", "tensor", "pipeline"]
"""How a cluster splits the model."""


@dataclass(frozen=True)
class Ngram:
    size_n: int = 12
    size_m: int = 48
    min_hits: int = 1


@dataclass(frozen=True)
class NgramMod:
    n_match: int = 24
    n_min: int = 48
    n_max: int = 64


@dataclass(frozen=True, kw_only=True)
class Speculation:
    types: tuple[SpecType, ...] = ("auto",)
    draft_model: str | None = None
    tree_budget: int = 0
    ngram_simple: Ngram = Ngram()
    ngram_map_k: Ngram = Ngram()
    ngram_map_k4v: Ngram = Ngram()
    ngram_mod: NgramMod = NgramMod()

    def __post_init__(self) -> None:
        for kind in self.types:
            if kind not in get_args(SpecType):
                raise Ds4Error(f"--spec-type takes {', '.join(get_args(SpecType))}, not {kind!r}")
            if kind == "none" and len(self.types) > 1:
                raise Ds4Error("--spec-type none cannot be listed with a drafter")
        takers = [kind for kind in self.types if kind == "auto" or kind.startswith("draft-")]
        if self.draft_model is not None and len(takers) != 1:
            raise Ds4Error("--draft-model needs one of auto or draft-* in --spec-type")
        for kind in ("draft-model", "draft-dflash"):
            if self.draft_model is None and kind in self.types:
                raise Ds4Error(f"--spec-type {kind} needs --draft-model")
        if self.ngram_mod.n_min > self.ngram_mod.n_max:
            raise Ds4Error("--spec-ngram-mod-n-min cannot be above --spec-ngram-mod-n-max")


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str | None = None
    """A folder or a hub name. None is the default model for this machine."""
    trust_remote_code: bool = False
    context: int | None = None
    """None is the model's own, as far as memory allows."""
    max_tokens: int | None = None
    """The reply limit of requests that set none."""
    think: bool = True
    """Whether a thinking model thinks when the request does not say."""
    reasoning_budget: int = -1
    """The most reasoning tokens for requests that set no budget. -1 is no limit."""
    temperature: float | None = None
    """This and the next six are for requests that leave them out. None is the model's own."""
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    kernels: Literal["auto", "off"] = "auto"
    threads: int | None = None
    max_batch: int = 16
    prefill_chunk: int = 2048
    """The most prompt tokens in one step."""
    step_timeout: float = 300
    """Seconds after which a step counts as stuck, and the requests that wait on it fail."""
    memory_mb: int | None = None
    """The budget for weights, live caches and checkpoints. None derives it from the machine."""
    kv_bits: Literal[4, 8] | None = None
    """Quantizes the caches that grow with each token. None keeps the model's own type."""
    wire_memory: bool = True
    checkpoint_mb: int | None = None
    """The most that checkpoints may fill. 0 keeps none; None derives it from the budget."""
    rebuild: Literal["background", "lazy"] = "background"
    kv_disk_dir: Path | None = None
    """None is a folder in the user's cache folder."""
    kv_disk_space_mb: int = 4096
    """0 turns the disk tier off."""
    kv_cache_min_tokens: int = 512
    """Shorter prefixes are neither written to disk nor read from it."""
    kv_disk_bits: Literal[8] | None = None
    """None stores rows as they are."""
    speculation: Speculation = Speculation()
    trace: Path | None = None
    chat_template: Path | None = None
    """A Jinja file that replaces the model's own chat template."""
    model_dirs: tuple[Path, ...] = ()
    """Folders of models, which can then be named without their paths."""
    adapter: Path | None = None
    """A folder with a LoRA in mlx-lm's format."""
    pooling: Pooling | None = None
    """How an embedding model makes one vector of its tokens. None is what its files say."""
