"""Models from the Hugging Face hub, through its cache."""

import logging
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    errors,
    get_cached_repo_tree,
    is_offline_mode,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    filter_repo_objects,
    tqdm,
    validate_repo_id,
)
from mlx_lm.utils import DEFAULT_ALLOW_PATTERNS

from ds4.errors import Ds4Error, ModelError
from ds4.model.memory import check_fit
from ds4.model.source.config import check_config, head_kind, read_json
from ds4.model.source.download import (
    Progress,
    download_file,
    hub_cache,
    progress_bars,
    repository_folder,
)
from ds4.model.source.kind import ENCODER_FILES, model_kind
from ds4.model.source.source import JSON_FILES, ModelSource
from ds4.model.source.weight_files import INDEX, choose_weight_files, find_weight_files, gguf_error

log = logging.getLogger(__name__)

_VOCABULARIES = ["tokenizer.json", "vocab.*", "tekken.json", "*.model", "*.tiktoken"]
_SMALL_FILES = [
    *JSON_FILES,
    *ENCODER_FILES,
    INDEX,
    *_VOCABULARIES,
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]
"""What ds4 reads besides the weights. A cached copy that lacks one of them is not complete."""
_MLX_LM_FILES = [pattern for pattern in DEFAULT_ALLOW_PATTERNS if "safetensors" not in pattern]
_IGNORED = [".*", "*/*.model"]
_HUB_ADDRESS = re.compile(r"^(https?://)?(huggingface|hf)\.co/")
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
TOWER = re.compile(
    r"(^|\.)(visual|vision_\w+|embed_vision|connector|audio_tower|multi_modal_projector)\."
)


class UnknownModelError(ModelError):
    """The name may be misspelled."""


def hub_name(name: str) -> str:
    """Checks OWNER/MODEL[@REVISION], which may be given as the address of the model's page."""
    repository, at, revision = _HUB_ADDRESS.sub("", name).partition("@")
    if re.search(r"\.gguf$|gguf:", repository, re.IGNORECASE):
        raise gguf_error(name)
    try:
        validate_repo_id(repository)
    except errors.HFValidationError as error:
        raise UnknownModelError(
            f"{name!r} is neither a folder nor a hub name (owner/model); check the spelling"
        ) from error
    if at and not _REVISION.fullmatch(revision):
        raise ModelError(f"{revision!r} is not the name of a branch, a tag or a commit")
    return repository if revision in ("", "main") else f"{repository}@{revision}"


def fetch(name: str, trusted: bool, budget_bytes: int | None) -> Path:
    """The model's folder in the cache. The network is used only if files are missing there."""
    cached = _usable_snapshot(name)
    if cached and not lacks_files(name, cached, trusted):
        return cached
    try:
        with progress_bars() as progress:
            commit = cached.name if cached else None
            return _download(name, commit, trusted, budget_bytes, progress)
    except ModelError:
        raise
    except Exception as error:
        # The hub client lets the errors of its HTTP and transfer libraries through.
        if not cached:
            raise _explain(name, error) from error
        log.warning("Using an incomplete copy from the cache: %s", _explain(name, error))
        return cached


def update(name: str, progress: Progress) -> Path:
    """As `fetch`, but always asks the hub for the newest commit. It runs none of the model."""
    try:
        return _download(name, None, True, None, progress)
    except Ds4Error:
        raise
    except Exception as error:
        raise _explain(name, error) from error


def has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)


def lacks_files(name: str, folder: Path, trusted: bool = False) -> bool:
    """Whether the repository has small files that ds4 needs and this snapshot lacks."""
    if folder.parent.name != "snapshots":
        return True
    try:
        listing = _listing(name.partition("@")[0], folder)
    except errors.CachedRepoTreeNotFoundError:
        # Older hub clients kept no listing, and older programs did not fetch a template's file.
        return _may_lack_template(folder)
    # A model's own code may read any of the files beside it.
    patterns = [*_SMALL_FILES, *_MLX_LM_FILES] if trusted else _SMALL_FILES
    wanted = filter_repo_objects(listing, allow_patterns=patterns, ignore_patterns=_IGNORED)
    return not all((folder / file).exists() for file in wanted)


def _may_lack_template(folder: Path) -> bool:
    known_absent = folder.parents[1] / ".no_exist" / folder.name / "chat_template.jinja"
    if any(folder.glob("chat_template.*")) or known_absent.exists():
        return False
    source = ModelSource.read(folder)
    chats = not head_kind(source.config) and model_kind(source) == "chat"
    return chats and not source.files["tokenizer_config.json"].get("chat_template")


def _usable_snapshot(name: str) -> Path | None:
    repository, _, revision = name.partition("@")
    config = try_to_load_from_cache(repository, "config.json", revision=revision or None)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    try:
        find_weight_files(folder)
        # A head borrows its target's vocabulary.
        return folder if has_vocabulary(folder) or head_kind(read_json(Path(config))) else None
    except ModelError:
        return None


def _download(
    name: str, commit: str | None, trusted: bool, budget_bytes: int | None, progress: Progress
) -> Path:
    repository, _, revision = name.partition("@")
    progress("pulling manifest", 0, 0)
    commit = commit or HfApi().model_info(repository, revision=revision or None).sha
    # Small files first, so that a model which cannot run is refused before its weights are fetched.
    folder = Path(
        snapshot_download(
            repository,
            revision=commit,
            allow_patterns=[*_SMALL_FILES, *_MLX_LM_FILES],
            ignore_patterns=_IGNORED,
            tqdm_class=_NoBar,
        )
    )
    sizes = _listing(repository, folder)
    weights = choose_weight_files(sizes, folder, name)
    config = ModelSource.read(folder).config
    check_config(config, folder, trusted)
    total = weight_bytes = sum(sizes[file] for file in weights)
    if budget_bytes is not None and weight_bytes >= budget_bytes and "vision_config" in config:
        weight_bytes -= sum(_tower_bytes(repository, file, folder.name) for file in weights)
    check_fit(name, weight_bytes, budget_bytes)
    if absent := [file for file in weights if not (folder / file).exists()]:
        done = total - sum(sizes[file] for file in absent)
        log.info("Downloading %s (%.2f GB)", name, (total - done) / 1e9)

        def report(file_bytes: int) -> None:
            progress(f"pulling {name}", done + file_bytes, total)

        for file in absent:
            download_file(repository, folder.name, file, report)
            done += sizes[file]
        report(0)
    # The name moves to the new commit last, so that an interrupted update leaves the old in use.
    _write_ref(folder.parents[1] / "refs" / (revision or "main"), folder.name)
    return folder


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _write_ref(ref: Path, commit: str) -> None:
    ref.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=hub_cache(), prefix=".ds4-") as scratch:
        Path(scratch, "ref").write_text(commit)
        Path(scratch, "ref").replace(ref)


def _tower_bytes(name: str, file: str, revision: str) -> int:
    """The size of a file's vision and audio weights. Only its header is fetched."""
    tensors = HfApi().parse_safetensors_file_metadata(name, file, revision=revision).tensors
    ranges = (tensor.data_offsets for key, tensor in tensors.items() if TOWER.search(key))
    return sum(end - start for start, end in ranges)


def _listing(name: str, folder: Path) -> dict[str, int]:
    """The size of each file in the repository, as the cache recorded it."""
    return {file.path: file.size for file in get_cached_repo_tree(name, revision=folder.name)}


def _explain(name: str, error: Exception) -> ModelError:
    exists = os.path.exists(repository_folder(name.partition("@")[0]))  # noqa: PTH110
    return (ModelError if exists else UnknownModelError)(_cause(name, error))


def _cause(name: str, error: Exception) -> str:
    if is_offline_mode():
        return f"{name} is not a folder or wholly in the hub cache; unset HF_HUB_OFFLINE to get it"
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated; ask for access at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return "{} has no branch, tag or commit named {}".format(*name.partition("@")[::2])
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
