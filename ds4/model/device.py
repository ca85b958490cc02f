"""The machine's memory, and the limits that MLX is given."""

import ctypes

import mlx.core as mx
import psutil

from ds4.mac_settings import MacSettings, mac_settings

_MOST_POOLED_GPU = 1 << 30
_MOST_POOLED_CPU = 32 << 20
"""The system's allocator is cheap, so a CPU gains little from a pool."""


def has_gpu() -> bool:
    return mx.default_device() == mx.gpu


def overlaps_steps() -> bool:
    """Whether a decode step is queued before the one ahead of it is read."""
    return mac_settings() is not MacSettings.OFF


def matmul_tile() -> int:
    """The rows that a quantized matrix product works on at a time."""
    return 16 if mac_settings() is MacSettings.OFF else 64


def usable_memory() -> int:
    return _working_set() or psutil.virtual_memory().total * 3 // 4


def limit_memory(budget: int, pool: int, wire: bool) -> None:
    mx.set_cache_limit(min(pool, _MOST_POOLED_GPU if has_gpu() else _MOST_POOLED_CPU))
    working_set = _working_set()
    if working_set:
        # Past this, MLX waits for queued work to free its buffers before it queues more.
        mx.set_memory_limit(budget)
    if wire and working_set:
        # Wired pages are never compressed or swapped out between requests.
        mx.set_wired_limit(min(budget, working_set))


def release_pool() -> None:
    mx.clear_cache()


def return_freed_memory() -> None:
    """glibc keeps freed pages for the thread that freed them, which may never want them again."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def gpu_bytes() -> int | None:
    return mx.get_active_memory() + mx.get_cache_memory() if has_gpu() else None


def _working_set() -> int:
    return int(mx.device_info().get("max_recommended_working_set_size", 0))
