"""The ds4 cache command: what the disk tier holds, and emptying it."""

import argparse
import sys
from datetime import datetime

from ds4.cache.inventory import StoredModel, delete_all, take_inventory
from ds4.cli.configuration import Configuration
from ds4.cli.console import Commands, aligned, new_command, printable
from ds4.cli.options import add_config, add_disk_folder
from ds4.errors import os_errors
from ds4.paths import checkpoint_folder

_MB = 1 << 20
_HEADINGS = ("MODEL", "KEY", "TOKENS", "FILES", "MB", "LAST USED")


def add_command(commands: Commands) -> None:
    parser = new_command(commands, "cache", "list or delete the checkpoints on disk", None)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    for name, summary, run in (
        ("ls", "show what is stored for each model", _list),
        ("clear", "delete all stored checkpoints", _clear),
    ):
        add = new_command(actions, name, summary, run).add_argument
        add_disk_folder(add)
        add_config(add)


def _list(arguments: argparse.Namespace) -> None:
    root = checkpoint_folder(Configuration(arguments).arguments.kv_disk_dir)
    with os_errors("read"):
        stored = take_inventory(root)
    if rows := sorted(map(_describe, stored)):
        print(*aligned([_HEADINGS, *rows]), sep="\n")
    print(f"{_amount([size for model in stored for size in model.file_bytes])} in {root}")


def _describe(model: StoredModel) -> tuple[str, ...]:
    return (
        printable(model.name or "(unreadable)"),
        model.key[:8],
        str(model.tokens),
        str(len(model.file_bytes)),
        f"{sum(model.file_bytes) / _MB:.1f}",
        f"{datetime.fromtimestamp(model.last_used):%Y-%m-%d %H:%M}{' (in use)' * model.in_use}",
    )


def _clear(arguments: argparse.Namespace) -> None:
    root = checkpoint_folder(Configuration(arguments).arguments.kv_disk_dir)
    with os_errors("delete"):
        sizes, in_use = delete_all(root)
    for folder in in_use:
        print(f"A server is using {folder}, and will write there again", file=sys.stderr)
    print(f"Deleted {_amount(sizes)} from {root}")


def _amount(sizes: list[int]) -> str:
    return f"{len(sizes)} {'file' if len(sizes) == 1 else 'files'} ({sum(sizes) / _MB:.1f} MB)"
