"""Lists and deletes the checkpoints on disk, with no model loaded."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ds4.cache.disk import files
from ds4.cache.disk.tree import Tree


@dataclass(frozen=True)
class StoredModel:
    """The files of one model under one key."""

    name: str | None
    """None if no file can be read."""
    key: str
    tokens: int
    file_bytes: list[int]
    last_used: float
    in_use: bool


def take_inventory(root: Path) -> list[StoredModel]:
    """One entry for each key that has files. May raise OSError."""
    stored = []
    for folder in files.key_folders(root) if root.exists() else ():
        if held := list(files.scan(folder)):
            tree = Tree(folder)
            tree.adopt(held)
            stored.append(
                StoredModel(
                    name=next((file.label.model for file in held if file.label), None),
                    key=tree.key,
                    tokens=sum(len(piece.label.tokens) for piece in tree.pieces.values()),
                    file_bytes=[file.nbytes for file in held],
                    last_used=max(file.used for file in held),
                    in_use=files.in_use(folder),
                )
            )
    return stored


def delete_all(root: Path) -> tuple[list[int], list[Path]]:
    """Returns the sizes of the deleted files, and the folders that a server is still using."""
    sizes, in_use = [], []
    for folder in files.key_folders(root) if root.exists() else ():
        for path in files.own_paths(folder):
            with suppress(FileNotFoundError):
                size = path.stat().st_size
                path.unlink()
                sizes.append(size)
        if files.in_use(folder):
            in_use.append(folder)
        elif not any(folder.iterdir()):
            folder.rmdir()
    return sizes, in_use
