"""The folders in which models are kept, and the name that each model has there."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ds4.errors import ModelError
from ds4.model.library.local_model import Origin
from ds4.model.source.config import read_json, read_text
from ds4.model.source.download import hub_cache
from ds4.paths import quantized_folder


@dataclass(frozen=True)
class Entry:
    """A folder that may hold a model. Nothing in it has been checked."""

    name: str
    path: Path
    origin: Origin


def find_entries(model_dirs: Sequence[Path]) -> Iterator[Entry]:
    """In order of precedence. A folder that cannot be read counts as empty."""
    shared = os.environ.get("DS4_SHARED_MODELS", "hub,lm-studio")
    for folder in model_dirs:
        yield from _folder_entries(folder.expanduser().absolute(), "folder")
    yield from _folder_entries(quantized_folder(), "ds4")
    if "hub" in shared:
        yield from _hub_entries()
    if "lm-studio" in shared:
        yield from _folder_entries(_lm_studio_folder(), "lm-studio")


def _folder_entries(root: Path, origin: Origin) -> Iterator[Entry]:
    """`root` is one model, or holds folders named MODEL or OWNER/MODEL."""
    if origin == "folder" and (root / "config.json") in _children(root):
        yield Entry(root.name, root, origin)
        return
    for child in _children(root):
        for folder in [child] if _holds_model(child) else filter(_holds_model, _children(child)):
            yield Entry(str(folder.relative_to(root)), folder, origin)


def _holds_model(folder: Path) -> bool:
    return any(file.name == "config.json" or file.suffix == ".gguf" for file in _children(folder))


def _hub_entries() -> Iterator[Entry]:
    for repository in _children(hub_cache()):
        kind, _, name = repository.name.replace("--", "/").partition("/")
        if kind != "models":
            continue
        refs = repository / "refs"
        files = sorted(file for file in refs.rglob("*") if file.is_file())
        for file in files:
            revision = str(file.relative_to(refs))
            with suppress(ModelError):
                snapshot = repository / "snapshots" / read_text(file).strip()
                yield Entry(name if revision == "main" else f"{name}@{revision}", snapshot, "hub")
        if not files:
            # A download that was interrupted has no ref yet.
            yield Entry(name, repository, "hub")


def _lm_studio_folder() -> Path:
    home = Path.home() / ".lmstudio"
    with suppress(ModelError):
        home = Path(read_text(Path.home() / ".lmstudio-home-pointer").strip() or home)
    with suppress(ModelError):
        if chosen := read_json(home / "settings.json").get("downloadsFolder"):
            return Path(str(chosen))
    return home / "models" if _children(home) else Path.home() / ".cache/lm-studio/models"


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(child for child in folder.iterdir() if not child.name.startswith("."))
    except OSError:
        return []
