"""Checkpoints that a release has written stay readable. Never write `version_1` again.

It holds one sequence of a cache with a layer of each kind, filled by `advance`: two runs of
rows and a mark, under KEY.
"""

import shutil
from pathlib import Path

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache

from ds4.cache.disk.files import key_folder
from ds4.cache.disk.store import DiskStore
from ds4.cache.disk.tier import DiskTier
from ds4.kernels.ops import Ops
from ds4.model.state.cache import SequenceCache
from ds4.model.state.snapshot import Snapshots
from ds4.tokens import as_tokens

SAMPLE = Path(__file__).with_name("version_1")
KEY = "0123456789abcdef" * 2
TOKENS = as_tokens(range(100, 120))


def new_cache():
    return SequenceCache(lambda: [KVCache(), RotatingKVCache(4), ArraysCache(2)], Ops())


def advance(cache, length):
    rows, window, recurrent = cache.layers
    for position in range(cache.length, length):
        keys = mx.array([[[[position, 0.5]]]], mx.bfloat16)
        rows.update_and_fetch(keys, -keys)
        window.update_and_fetch(keys.astype(mx.float16), 2 * keys.astype(mx.float16))
        recurrent[0] = mx.array([[position / 4]])
    cache.length = length
    return cache


def open_folder(root):
    store = DiskStore(key_folder(root, KEY), "sample", 1 << 20)
    store.claim()
    return DiskTier(store, Snapshots(advance(new_cache(), 2), Ops(), False), new_cache, 1)


def contents(cache):
    arrays = [array[:, :, : cache.length] for array in cache.growing[0].arrays()]
    return [(array.dtype, array.tolist()) for array in arrays + cache.mark().arrays()]


def test_version_1_is_read(root):
    disk = open_folder(shutil.copytree(SAMPLE, root))
    match = disk.match(TOKENS + as_tokens([7]), len(TOKENS), None)
    assert match.position == len(TOKENS)
    while (cache := disk.load(match, alone=True)) is None:
        assert len(disk.store.tree.pieces) == 3
    disk.close(())
    assert contents(cache) == contents(advance(new_cache(), len(TOKENS)))
