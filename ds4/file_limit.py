"""Keeps mlx-lm's import from failing on, or lowering, the limit on open files."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lenient_file_limit() -> Iterator[None]:
    """Within the block, a request to set that limit only raises it, as far as the system allows.

    mlx-lm sets it to 2048 of at most 4096 when it is imported, which `ulimit -n 1024` forbids.
    """
    stock = resource.setrlimit

    def set_limit(kind: int, limits: tuple[int, int], /) -> None:
        if kind != resource.RLIMIT_NOFILE:
            return stock(kind, limits)
        soft, hard = resource.getrlimit(kind)
        wanted = limits[0] if hard == resource.RLIM_INFINITY else min(limits[0], hard)
        return stock(kind, (max(soft, wanted), hard))

    resource.setrlimit = set_limit
    try:
        yield
    finally:
        resource.setrlimit = stock
