"""Downloads a large file into the hub cache, in a way that a later process can resume.

The hub client deletes a partial file when it is interrupted, so only its transfer is used here.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, utils
from huggingface_hub.file_download import http_get, repo_folder_name

from ds4.errors import ModelError

Progress = Callable[[str, int, int], None]
"""Takes what is being done, and how many of how many bytes are done. Both may be 0."""

_SHA256 = re.compile("[0-9a-f]{64}")
_utils: Any = utils  # The package does not declare what it exports.


def hub_cache() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def repository_folder(repository: str) -> Path:
    return hub_cache() / repo_folder_name(repo_id=repository, repo_type="model")


def download_file(repository: str, commit: str, file: str, report: Callable[[int], None]) -> None:
    """Calls `report` with the number of the file's bytes that are on disk, as they arrive."""
    url = hf_hub_url(repository, file, revision=commit)
    metadata = get_hf_file_metadata(url)
    digest, size = metadata.etag or "", metadata.size or 0
    # The others are too small to be worth resuming, or too large for plain HTTP.
    if _SHA256.fullmatch(digest) and 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        folder = repository_folder(repository)
        lock = hub_cache() / ".locks" / folder.name / f"{digest}.lock"
        lock.parent.mkdir(parents=True, exist_ok=True)
        with _utils.WeakFileLock(lock):
            if not (folder / "blobs" / digest).exists():
                _download_blob(url, folder / "blobs" / digest, size, report)
    # This finds the blob, and links it into the snapshot.
    hf_hub_download(repository, file, revision=commit)


def _download_blob(url: str, blob: Path, size: int, report: Callable[[int], None]) -> None:
    partial = blob.with_suffix(".incomplete")
    blob.parent.mkdir(exist_ok=True)
    with partial.open("ab") as stream:

        @contextmanager
        def bar(**_options: object) -> Iterator[object]:
            yield SimpleNamespace(update=lambda _count: report(stream.tell()))

        if stream.tell() < size:
            http_get(
                url,
                stream,
                resume_size=stream.tell(),
                headers=_utils.build_hf_headers(),
                expected_size=size,
                tqdm_class=cast(Any, bar),
            )
    with partial.open("rb") as written:
        whole = hashlib.file_digest(written, "sha256").hexdigest() == blob.name
    if not whole:
        partial.unlink()
        raise ModelError(f"{url} arrived damaged, and was discarded; try again")
    partial.replace(blob)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Draws a bar on standard error for each step that counts bytes."""
    bars: dict[str, Any] = {}

    def show(status: str, done: int, total: int) -> None:
        if total:
            if status not in bars:
                options = {"unit": "B", "unit_scale": True, "initial": done, "total": total}
                bars[status] = _utils.tqdm(desc=status, **options)
            bars[status].update(done - bars[status].n)
            if done == total:
                bars[status].close()

    try:
        yield show
    finally:
        for bar in bars.values():
            bar.close()
