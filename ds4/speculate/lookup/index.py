"""Finds where a text has a run of tokens, without reading the text."""

import numpy as np
from numpy.typing import NDArray

Text = NDArray[np.intc]
Positions = NDArray[np.intp]

_POSITION_BITS = 22
_HASH_BITS = (11, 10, 6, 5, 4, 2, 2, 2)
"""How many bits of a key each token before a position gets, the nearest token first."""
_SHIFTS = (64 - np.cumsum(_HASH_BITS)).tolist()
_MULTIPLIER = 0x9E3779B1
_NEIGHBOURS = 16

KEY_TOKENS = len(_HASH_BITS)


class Index:
    """The positions of a text, sorted by the tokens before them, and then in order.

    Positions that follow the same tokens are neighbours, as in a suffix array. It takes 8 bytes
    a token, and nothing changes after construction, so threads share it.
    """

    def __init__(self, text: Text, start: int = 0) -> None:
        """Covers the positions from `start` on, or the last four million of them."""
        self._start = max(start, KEY_TOKENS, len(text) - (1 << _POSITION_BITS))
        count = max(len(text) - self._start, 0)
        hashes = text[self._start - KEY_TOKENS :].view(np.uint32) * np.uint32(_MULTIPLIER)
        # The keys' two halves are built apart, which moves half as much memory.
        low, high = np.arange(count, dtype=np.uint32), np.zeros(count, np.uint32)
        for back, (bits, shift) in enumerate(zip(_HASH_BITS, _SHIFTS, strict=True), 1):
            half = high if shift >= 32 else low
            half |= hashes[KEY_TOKENS - back :][:count] >> (32 - bits) << shift % 32
        self._keys = high.astype(np.uint64) << np.uint64(32) | low
        self._keys.sort()

    def near(self, recent: list[int]) -> Positions:
        """A few positions whose preceding tokens are most like the end of `recent`.

        Of equal ones the latest are given. Keys are hashes, so the caller must compare the tokens.
        """
        key = position_mask = (1 << _POSITION_BITS) - 1
        for token, bits, shift in zip(reversed(recent), _HASH_BITS, _SHIFTS, strict=False):
            key |= (token * _MULTIPLIER & 0xFFFFFFFF) >> (32 - bits) << shift
        at = int(self._keys.searchsorted(np.uint64(key)))
        keys = self._keys[max(at - 2 * _NEIGHBOURS, 0) : at + _NEIGHBOURS]
        return (keys & np.uint64(position_mask)).astype(np.intp) + self._start
