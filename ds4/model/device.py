"""The machine's memory, and the limits that MLX is given."""

import gc
import threading

import mlx.core as mx
import numpy as np
import psutil

from ds4.mac_settings import MacSettings, mac_settings

_MOST_POOLED_GPU = 1 << 30
_MOST_POOLED_CPU = 32 << 20
"""The system's allocator is cheap, so a CPU gains little from a pool."""

_PAGE_BYTES = 16 << 10
_WIRED_MARGIN = 32 << 20
_padding: list[mx.array] = []

_spare_streams: list[mx.Stream] = []
_thread = threading.local()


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


def limit_memory(total_bytes: int, pool_bytes: int) -> None:
    mx.set_cache_limit(min(pool_bytes, _MOST_POOLED_GPU if has_gpu() else _MOST_POOLED_CPU))
    if _working_set():
        # Past this, MLX waits for queued work to free its buffers before it queues more.
        mx.set_memory_limit(total_bytes)


def wire_allocated(wanted: bool) -> None:
    """Keeps the buffers that exist now in RAM, and none that are made later.

    Wiring and unwiring buffers under load has panicked macOS kernels (mlx issue 3186). MLX wires
    each new buffer that fits under its wired limit, so the limit must be left with no slack.
    """
    if _padding:
        mx.set_wired_limit(0)
        _padding.clear()
    if not (wanted and _working_set()):
        return
    gc.collect()
    mx.synchronize()
    mx.clear_cache()
    # The limit counts whole pages and MLX's heap, which the active memory leaves out.
    mx.set_wired_limit(min(mx.get_active_memory() + _WIRED_MARGIN, _working_set()))
    # Buffers of halving sizes, largest first, fill what is left of the margin to within a page.
    size = _WIRED_MARGIN
    while (size := size // 2) >= _PAGE_BYTES:
        _padding.append(mx.array(np.zeros(size, np.uint8)))


def borrow_cpu_stream() -> None:
    """Gives this thread a CPU stream that an earlier model has used, if there is one.

    MLX would make a new one for each thread, and never ends the worker thread behind it.
    """
    try:
        _thread.stream = _spare_streams.pop()
    except IndexError:
        _thread.stream = mx.new_thread_unsafe_stream(mx.cpu)
    mx.set_default_stream(_thread.stream)


def release_streams() -> None:
    """The last MLX call of a thread."""
    mx.synchronize()
    mx.clear_streams()
    if stream := vars(_thread).pop("stream", None):
        _spare_streams.append(stream)


def release_pool() -> None:
    mx.clear_cache()


def gpu_bytes() -> int | None:
    return mx.get_active_memory() + mx.get_cache_memory() if has_gpu() else None


def _working_set() -> int:
    return int(mx.device_info().get("max_recommended_working_set_size", 0))
