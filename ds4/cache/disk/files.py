"""The folder on disk: a subfolder for each key, and in it only names that ds4 can recognize."""

import errno
import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ds4.cache.disk.format import DamagedError, Label, OtherVersionError, read_label

_FOLDER = re.compile(r"ds4-[0-9a-f]{32}")
_FILE = re.compile(r"[0-9a-f]{32}\.(safetensors|partial)")


@dataclass(frozen=True)
class File:
    path: Path
    nbytes: int
    used: float
    label: Label | None
    """None if it is unfinished, damaged or of another version."""
    other_version: bool = False


def key_folder(root: Path, key: str) -> Path:
    return root / f"ds4-{key}"


def key_of(folder: Path) -> str:
    return folder.name.removeprefix("ds4-")


def file_path(folder: Path, label: Label) -> Path:
    return folder / f"{label.name}.safetensors"


def key_folders(root: Path) -> list[Path]:
    named = (path for path in root.iterdir() if _FOLDER.fullmatch(path.name))
    return sorted(path for path in named if _is_own_folder(path))


def own_paths(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        regular = [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]
    return [folder / name for name in sorted(regular) if _FILE.fullmatch(name)]


def scan(folder: Path) -> Iterator[File]:
    for path in own_paths(folder):
        label, other_version = None, False
        try:
            status = path.stat()
        except FileNotFoundError:
            continue
        try:
            label = read_label(path) if path.suffix == ".safetensors" else None
        except (DamagedError, OtherVersionError, OSError) as error:
            other_version = isinstance(error, OtherVersionError)
        yield File(path, status.st_size, status.st_mtime, label, other_version)


def make_private(folder: Path) -> None:
    """Create a key's folder for its owner only. An existing parent keeps its mode."""
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    if not _is_own_folder(folder):
        raise PermissionError(errno.EPERM, f"{folder.name} is a link, or belongs to another user")
    folder.chmod(0o700)


def lock(folder: Path) -> int | None:
    """A descriptor that holds the lock until it is closed. None if another has the lock."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:
        # Some network file systems have no locks. Sharing the folder then costs only misses.
        pass
    return descriptor


def in_use(folder: Path) -> bool:
    descriptor = lock(folder)
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is None


def write(path: Path, data: bytes) -> None:
    """Write by rename. There is no fsync, since a file torn by a power cut fails its checksum."""
    make_private(path.parent)
    partial = path.with_suffix(".partial")
    try:
        partial.unlink(missing_ok=True)
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        partial.replace(path)
    except OSError:
        delete([partial])
        raise


def touch(paths: Iterable[Path]) -> set[Path]:
    """Record a use that outlasts the process. Returns the files that have gone."""
    gone = set()
    for path in paths:
        try:
            os.utime(path)
        except FileNotFoundError:
            gone.add(path)
        except OSError:
            continue
    return gone


def delete(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def _is_own_folder(path: Path) -> bool:
    try:
        return not path.is_symlink() and path.is_dir() and path.stat().st_uid == os.geteuid()
    except FileNotFoundError:
        return False
