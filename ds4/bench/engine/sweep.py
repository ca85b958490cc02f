"""Engine mode's frontiers and CSV. The defaults and the columns are those of antirez/ds4."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ds4.bench.errors import BenchError

COLUMNS = "ctx_tokens,prefill_tokens,prefill_tps,gen_tokens,gen_tps,kvcache_bytes"
CTX_START, CTX_MAX = 2048, 32768


@dataclass(frozen=True, kw_only=True)
class Sweep:
    prompt_file: Path | None = None
    chat_prompt_file: Path | None = None
    system: str = "You are a helpful assistant."
    ctx_start: int | None = None
    ctx_max: int | None = None
    step_incr: int = 2048
    step_mul: float = 1.0
    gen_tokens: int = 128

    def __post_init__(self) -> None:
        if self.ctx_start and self.ctx_max and self.ctx_start > self.ctx_max:
            raise BenchError(f"--ctx-start {self.ctx_start} is past --ctx-max {self.ctx_max}")

    def within(self, context: int | None) -> "Sweep":
        """With no --ctx-max, the sweep ends where the model's context does, if that is sooner."""
        if self.ctx_max or not context:
            return self
        end = min(CTX_MAX, context - self.gen_tokens)
        return replace(self, ctx_max=max(end, self.ctx_start or 1))

    def frontiers(self) -> Iterator[int]:
        end = self.ctx_max or max(CTX_MAX, self.ctx_start or 0)
        frontier = self.ctx_start or CTX_START
        while frontier < end:
            yield frontier
            if self.step_mul == 1:
                frontier += self.step_incr
            else:
                frontier = max(frontier + 1, math.ceil(min(frontier * self.step_mul, end)))
        yield end


@dataclass(frozen=True, kw_only=True)
class Frontier:
    ctx_tokens: int
    prefill_tokens: int
    prefill_seconds: float
    generated: list[int]
    gen_seconds: float
    kvcache_bytes: int

    def csv(self) -> str:
        count = len(self.generated)
        prefill_rate = self.prefill_tokens / self.prefill_seconds
        gen_rate = count / self.gen_seconds if count else 0
        return (
            f"{self.ctx_tokens},{self.prefill_tokens},{prefill_rate:.2f},"
            f"{count},{gen_rate:.2f},{self.kvcache_bytes}"
        )
