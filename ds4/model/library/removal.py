"""Deletes a model from the folders that ds4 downloads or writes to."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from huggingface_hub import scan_cache_dir

from ds4.errors import ModelError, os_errors
from ds4.model.library.catalogue import Catalogue
from ds4.model.library.places import Entry, find_entries
from ds4.model.source.download import hub_cache, repository_folder
from ds4.paths import quantized_folder

_KEEPERS = {"lm-studio": "LM Studio's folder", "folder": "a --model-dir folder"}


@dataclass(frozen=True)
class Removal:
    name: str
    path: Path
    """What will be deleted."""
    freed_bytes: int
    _delete: Callable[[], object]

    def carry_out(self) -> None:
        with os_errors("delete", kind=ModelError):
            self._delete()


def plan_removal(catalogue: Catalogue, name: str) -> Removal:
    """Deletes nothing yet. Raises ModelError if the model is unknown, or is not ds4's to delete."""
    entry = catalogue.entry(name)
    if entry is None:
        raise ModelError(f"there is no local model named {name!r}{catalogue.suggestion(name)}")
    if entry.origin == "hub":
        return _plan_in_hub_cache(entry)
    if entry.origin == "ds4" and entry.path.parent.resolve().is_relative_to(
        quantized_folder().resolve()
    ):
        return _plan_folder(entry.name, entry.path)
    keeper = _KEEPERS.get(entry.origin, "a linked folder")
    raise ModelError(f"{entry.name} is in {keeper}, from which ds4 deletes nothing: {entry.path}")


def _plan_folder(name: str, folder: Path) -> Removal:
    if folder.is_symlink():
        return Removal(name, folder, 0, folder.unlink)
    size = sum(file.lstat().st_size for file in folder.rglob("*") if not file.is_dir())
    return Removal(name, folder, size, partial(shutil.rmtree, folder))


def _plan_in_hub_cache(entry: Entry) -> Removal:
    repository, _, revision = entry.name.partition("@")
    folder = repository_folder(repository)
    others = [e for e in find_entries(()) if e != entry and e.path.is_relative_to(folder)]
    ref = folder / "refs" / (revision or "main")
    if any(other.path == entry.path for other in others) or (others and not entry.path.exists()):
        return Removal(entry.name, ref, 0, ref.unlink)
    cache = scan_cache_dir(hub_cache())
    # A fork has the same commits as its origin, so the hub client is shown this repository alone.
    own = frozenset(repo for repo in cache.repos if repo.repo_path.name == folder.name)
    commits = [revision.commit_hash for repo in own for revision in repo.revisions]
    if not others and (
        folder.is_symlink() or not commits or any(folder.glob("blobs/*.incomplete"))
    ):
        return _plan_folder(entry.name, folder)
    strategy = replace(cache, repos=own).delete_revisions(
        *([entry.path.name] if others else commits)
    )
    if not strategy.snapshots and not strategy.repos:
        raise ModelError(f"{folder} is damaged; delete it by hand")
    path = entry.path if others else folder
    return Removal(entry.name, path, strategy.expected_freed_size, strategy.execute)
