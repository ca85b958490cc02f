"""Sets up the disk tier for a loaded model."""

import logging
from importlib.metadata import version

from ds4.cache.disk.files import key_folder
from ds4.cache.disk.format import VERSION, digest
from ds4.cache.disk.store import DiskStore, reason
from ds4.cache.disk.tier import DiskTier
from ds4.cache.identity import weights_identity
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span
from ds4.model.memory import MB
from ds4.model.state.snapshot import Snapshots, unknown_kind
from ds4.paths import checkpoint_folder
from ds4.settings import Settings

log = logging.getLogger(__name__)

RESULTS_REVISION = 1
"""Raise it when a change to ds4's own model code alters what the same tokens put in a cache.

Stored checkpoints then stop matching, and are evicted first.
"""


def open_tier(runner: Runner, model: str, weights: str, settings: Settings) -> DiskTier | None:
    """None if there can be no tier."""
    sample = runner.new_cache()
    if kind := unknown_kind(sample):
        log.info("Disk cache: off, because this model's %s cannot be stored", kind)
        return None
    runner.forward([Span(sample, (1, 2), 0)])
    snapshots = Snapshots(sample, runner.ops, lossy=settings.kv_disk_bits == 8)
    head = runner.head and weights_identity(runner.head.source)
    # A fix to a model's code in mlx-lm can change what the same weights put in the cache.
    # The empty string is part of the published keys.
    facts: list[object] = [VERSION, weights, head, version("mlx-lm"), snapshots.layout, ""]
    # The keys of revision 1 were published without the number.
    key = digest(facts if RESULTS_REVISION == 1 else [*facts, RESULTS_REVISION])
    root = checkpoint_folder(settings.kv_disk_dir)
    store = DiskStore(key_folder(root, key), model, settings.kv_disk_space_mb * MB)
    try:
        store.claim()
    except OSError as error:
        log.warning("Disk cache: off, because %s cannot be used: %s", root, reason(error))
        store.close()
        return None
    if store.claimed:
        log.info("Disk cache: %.0f of %d MB in %s", store.nbytes / MB, store.limit // MB, root)
    else:
        log.warning("Disk cache: off while another server of this model uses %s", root)
    return DiskTier(store, snapshots, runner.new_cache, settings.kv_cache_min_tokens)
