"""Decodes images one at a time, and keeps the latest for the engine to collect."""

import threading

from cachetools import LRUCache

from ds4.cancellation import check_cancelled
from ds4.chat.images.families import Layout, Pixels
from ds4.chat.images.files import ImageFile

_CACHE_BYTES = 48 << 20
_MOST_REMEMBERED = 4096
_POLL_SECONDS = 0.05

_decoding = threading.Lock()
"""Held during a decode, so that the process has at most one image at its full size."""


class Decoder:
    """Safe to use from several threads. A damaged file raises a RequestError."""

    def __init__(self) -> None:
        self._tiles = LRUCache[tuple[bytes, Layout], list[Pixels]](_CACHE_BYTES, _size_in_bytes)
        self._sound = LRUCache[bytes, bool](_MOST_REMEMBERED)
        self._lock = threading.Lock()

    def check(self, file: ImageFile, layout: Layout) -> None:
        """Decodes the file, unless it is known to be sound."""
        with self._lock:
            if self._sound.get(file.digest):
                return
        self.tiles(file, layout)

    def tiles(self, file: ImageFile, layout: Layout) -> list[Pixels]:
        key = (file.digest, layout)
        while (tiles := self._cached(key)) is None:
            check_cancelled()
            if _decoding.acquire(timeout=_POLL_SECONDS):
                try:
                    return self._cached(key) or self._decode(file, layout)
                finally:
                    _decoding.release()
        return tiles

    def _cached(self, key: tuple[bytes, Layout]) -> list[Pixels] | None:
        with self._lock:
            return self._tiles.get(key)

    def _decode(self, file: ImageFile, layout: Layout) -> list[Pixels]:
        tiles = layout.cut(file.decode(layout.sizes[0]))
        with self._lock:
            self._sound[file.digest], self._tiles[file.digest, layout] = True, tiles
        return tiles


def _size_in_bytes(tiles: list[Pixels]) -> int:
    """An image that is larger than the cache takes all of it."""
    return min(sum(tile.nbytes for tile in tiles), _CACHE_BYTES)
