"""The ds4 cache command: what the disk tier holds, and emptying it."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from ds4.cache.disk import files
from ds4.cache.disk.tree import Tree
from ds4.cli.options import add_disk_folder
from ds4.errors import Ds4Error

_MB = 1 << 20
_HEADINGS = ("MODEL", "KEY", "TOKENS", "FILES", "MB", "LAST USED")


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "list or delete the checkpoints on disk"
    parser = commands.add_parser("cache", help=summary, description=summary, allow_abbrev=False)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    for name, run, summary in (
        ("ls", _list, "show what is stored for each model"),
        ("clear", _clear, "delete all stored checkpoints"),
    ):
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_disk_folder(action.add_argument)
        action.set_defaults(run=run)


def _list(arguments: argparse.Namespace) -> None:
    root = files.disk_folder(arguments.kv_disk_dir)
    with _file_errors("read"):
        found = {folder: list(files.scan(folder)) for folder in _key_folders(root)}
        rows = sorted(_describe(folder, held) for folder, held in found.items() if held)
    if rows:
        widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
        for row in (_HEADINGS, *rows):
            print("  ".join(map(str.ljust, row, widths)).rstrip())
    sizes = [file.nbytes for held in found.values() for file in held]
    print(f"{_amount(sizes)} in {root}")


def _describe(folder: Path, held: list[files.File]) -> tuple[str, ...]:
    tree = Tree(folder)
    tree.adopt(held)
    model = next((file.label.model for file in held if file.label), "(unreadable)")
    used = datetime.fromtimestamp(max(file.used for file in held))
    return (
        model if model.isprintable() else ascii(model),
        tree.key[:8],
        str(sum(len(piece.label.tokens) for piece in tree.pieces.values())),
        str(len(held)),
        f"{sum(file.nbytes for file in held) / _MB:.1f}",
        f"{used:%Y-%m-%d %H:%M}{' (in use)' if files.in_use(folder) else ''}",
    )


def _clear(arguments: argparse.Namespace) -> None:
    root, sizes = files.disk_folder(arguments.kv_disk_dir), []
    with _file_errors("delete"):
        for folder in _key_folders(root):
            for path in files.own_paths(folder):
                with suppress(FileNotFoundError):
                    size = path.stat().st_size
                    path.unlink()
                    sizes.append(size)
            if files.in_use(folder):
                print(f"A server is using {folder}, and will write there again", file=sys.stderr)
            elif not any(folder.iterdir()):
                folder.rmdir()
    print(f"Deleted {_amount(sizes)} from {root}")


def _key_folders(root: Path) -> list[Path]:
    return files.key_folders(root) if root.exists() else []


def _amount(sizes: list[int]) -> str:
    return f"{len(sizes)} {'file' if len(sizes) == 1 else 'files'} ({sum(sizes) / _MB:.1f} MB)"


@contextmanager
def _file_errors(verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Ds4Error(f"cannot {verb} {error.filename}: {error.strerror}") from error
