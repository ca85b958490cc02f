"""Tells one set of weights from another without reading them all."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from ds4.cache.disk.format import digest
from ds4.model.adapter import adapter_identity
from ds4.model.source.source import ModelSource

_SAMPLE_BYTES = 512
_MOST_SAMPLES = 8192


def weights_identity(source: ModelSource, adapter: Path | None = None) -> str:
    """A hash of the model's files. Call it before loading, in case they are replaced meanwhile.

    A file's time catches any edit in place. Samples of each tensor catch other weights whose
    time was preserved or reset, as archives and image builders do.
    """
    samples = max(1, _MOST_SAMPLES // len(source.weight_files))
    files = [_file_identity(file, samples) for file in source.weight_files]
    code = [digest(file.name, file.read_bytes()) for file in _own_code(source)]
    return digest([source.config, files, code, *([adapter_identity(adapter)] if adapter else [])])


def _own_code(source: ModelSource) -> list[Path]:
    return sorted(source.path.glob("*.py")) if source.config.get("model_file") else []


def _file_identity(path: Path, samples: int) -> tuple[int, int, str]:
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        header = file.read(int.from_bytes(file.read(8), "little"))
        content = hashlib.sha256(header)
        offsets = sorted(_sample_offsets(header))
        for offset in offsets[:: len(offsets) // samples + 1]:
            content.update(os.pread(file.fileno(), _SAMPLE_BYTES, 8 + len(header) + offset))
    return status.st_size, status.st_mtime_ns, content.hexdigest()


def _sample_offsets(header: bytes) -> Iterator[int]:
    for name, tensor in json.loads(header).items():
        if name != "__metadata__":
            start, end = tensor["data_offsets"]
            yield from (start, (start + end) // 2, max(start, end - _SAMPLE_BYTES))
