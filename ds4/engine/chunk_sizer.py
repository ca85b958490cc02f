"""Sizes prefill chunks by how long they take on this machine, at this context."""

ALONE_SECONDS = 2.0
"""Long enough to fill the hardware, short enough to notice a new request or a disconnect."""
SHARED_SECONDS = 0.2
"""The pause that streams see while a prompt is read beside them."""
BACKGROUND_SECONDS = 0.05
"""The most that a new request waits for a rebuild."""

_MOST_SCORES = 2048 * 16384
"""Tokens times context. Bounds attention's memory, and how long one GPU command can run."""


class ChunkSizer:
    def __init__(self, tile: int, longest_chunk: int, tokens_per_second: float) -> None:
        """Chunks are whole tiles, since the device takes as long over part of one."""
        self.shortest = min(tile, longest_chunk)
        self._longest = longest_chunk
        self._rate = tokens_per_second

    def chunk(self, seconds: float, context: int) -> int:
        tokens = min(int(self._rate * seconds), _MOST_SCORES // max(context, 1))
        return min(max(tokens - tokens % self.shortest, self.shortest), self._longest)

    def record(self, tokens: int, seconds: float) -> None:
        if tokens >= self.shortest:
            self._rate = (self._rate + tokens / seconds) / 2
