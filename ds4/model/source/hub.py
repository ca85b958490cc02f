"""Models from the Hugging Face hub, through its cache."""

import glob
import logging
import re
from pathlib import Path

from huggingface_hub import (
    HfApi,
    errors,
    get_cached_repo_tree,
    is_offline_mode,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

from ds4.errors import ModelError
from ds4.model.memory import check_fit
from ds4.model.source.config import check_config, head_kind, read_json
from ds4.model.source.source import JSON_FILES, ModelSource
from ds4.model.source.weight_files import INDEX, choose_weight_files, find_weight_files

log = logging.getLogger(__name__)

_VOCABULARIES = ["tokenizer.json", "vocab.*", "tekken.json", "*.model", "*.tiktoken"]
_SMALL_FILES = [
    *JSON_FILES,
    INDEX,
    *_VOCABULARIES,
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]
_IGNORED = [".*", "*/*.model", "*/*.py"]
_TOWER = re.compile(r"(^|\.)(visual|vision_\w+|audio_tower|multi_modal_projector)\.")


def fetch(name: str, trusted: bool, budget_bytes: int | None) -> Path:
    """The model's folder in the cache. The network is used only if files are missing there."""
    patterns = [*_SMALL_FILES, "*.py"] if trusted else _SMALL_FILES
    cached = _usable_snapshot(name)
    if cached and not _lacks_listed_files(name, cached, patterns):
        return cached
    try:
        return _download(name, patterns, trusted, budget_bytes)
    except ModelError:
        raise
    except Exception as error:
        # The hub client lets the errors of its HTTP and transfer libraries through.
        if not cached:
            raise ModelError(_explain(name, error)) from error
        log.warning("Using an incomplete copy from the cache: %s", _explain(name, error))
        return cached


def _usable_snapshot(name: str) -> Path | None:
    config = try_to_load_from_cache(name, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    try:
        find_weight_files(folder)
        # A head borrows its target's vocabulary.
        if head_kind(read_json(Path(config))):
            return folder
    except ModelError:
        return None
    has_vocabulary = any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)
    return folder if has_vocabulary else None


def _lacks_listed_files(name: str, folder: Path, patterns: list[str]) -> bool:
    try:
        listing = _listing(name, folder)
    except errors.CachedRepoTreeNotFoundError:
        # Older hub clients kept no listing.
        return False
    wanted = filter_repo_objects(listing, allow_patterns=patterns, ignore_patterns=_IGNORED)
    return not all((folder / file).exists() for file in wanted)


def _download(name: str, patterns: list[str], trusted: bool, budget_bytes: int | None) -> Path:
    # Small files first, so that a model which cannot run is refused before its weights are fetched.
    folder = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=_IGNORED))
    sizes = _listing(name, folder)
    weights = choose_weight_files(sizes, folder, name)
    config = ModelSource.read(folder).config
    check_config(config, folder, trusted)
    weight_bytes = sum(sizes[file] for file in weights)
    if budget_bytes is not None and weight_bytes >= budget_bytes and "vision_config" in config:
        weight_bytes -= sum(_tower_bytes(name, file, folder.name) for file in weights)
    check_fit(name, weight_bytes, budget_bytes)
    if absent := [file for file in weights if not (folder / file).exists()]:
        log.info("Downloading %s (%.2f GB)", name, sum(sizes[file] for file in absent) / 1e9)
        snapshot_download(name, revision=folder.name, allow_patterns=list(map(glob.escape, absent)))
    return folder


def _tower_bytes(name: str, file: str, revision: str) -> int:
    """The size of a file's vision and audio weights. Only its header is fetched."""
    tensors = HfApi().parse_safetensors_file_metadata(name, file, revision=revision).tensors
    ranges = (tensor.data_offsets for key, tensor in tensors.items() if _TOWER.search(key))
    return sum(end - start for start, end in ranges)


def _listing(name: str, folder: Path) -> dict[str, int]:
    """The size of each file in the repository, as the cache recorded it."""
    return {file.path: file.size for file in get_cached_repo_tree(name, revision=folder.name)}


def _explain(name: str, error: Exception) -> str:
    if is_offline_mode():
        return f"{name} is not a folder or wholly in the hub cache; unset HF_HUB_OFFLINE to get it"
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated; ask for access at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{name} is neither a folder nor a model on the Hugging Face hub; "
            "check the spelling, or set HF_TOKEN if it is private"
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"cannot save {name} ({error}); make room or set HF_HOME to another folder"
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
    detail = str(cause or error).strip().partition("\n")[0] or type(cause or error).__name__
    return f"cannot download {name} ({detail}); check the network, or name a local folder"
