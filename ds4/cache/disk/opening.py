"""Sets up the disk tier for a loaded model."""

import logging
from importlib.metadata import version

from ds4.cache.disk.files import disk_folder, key_folder
from ds4.cache.disk.format import VERSION, digest
from ds4.cache.disk.identity import weights_identity
from ds4.cache.disk.store import DiskStore, reason
from ds4.cache.disk.tier import DiskTier
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span
from ds4.model.state.snapshot import Snapshots, unknown_kind
from ds4.settings import Settings

log = logging.getLogger(__name__)

_MB = 1 << 20


def open_tier(
    runner: Runner, model: str, weights: str, settings: Settings, share: str = ""
) -> DiskTier | None:
    """`share` names this process's part of a sharded model. None if there can be no tier."""
    sample = runner.new_cache()
    if kind := unknown_kind(sample):
        log.info("Disk cache: off, because this model's %s cannot be stored", kind)
        return None
    runner.forward([Span(sample, (1, 2), 0)])
    snapshots = Snapshots(sample, runner.ops, lossy=settings.kv_disk_bits == 8)
    head = runner.head and weights_identity(runner.head.source)
    # A fix to a model's code in mlx-lm can change what the same weights put in the cache.
    key = digest([VERSION, weights, head, version("mlx-lm"), snapshots.layout, share])
    root = disk_folder(settings.kv_disk_dir)
    name = f"{model} ({share})" if share else model
    shelf = DiskStore(key_folder(root, key), name, settings.kv_disk_space_mb * _MB)
    try:
        shelf.claim()
    except OSError as error:
        log.warning("Disk cache: off, because %s cannot be used: %s", root, reason(error))
        shelf.close()
        return None
    if shelf.claimed:
        log.info("Disk cache: %.0f of %d MB in %s", shelf.nbytes / _MB, shelf.limit // _MB, root)
    else:
        log.warning("Disk cache: off while another server of this model uses %s", root)
    return DiskTier(shelf, snapshots, runner.new_cache, settings.kv_cache_min_tokens)
