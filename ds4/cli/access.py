"""The flags that say who may call the server."""

import argparse
import os
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ds4.server.http.access import Access

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(:[0-9]+)?|null|\*")


def add_access(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--api-key",
        type=_key,
        default=os.environ.get("DS4_API_KEY") or None,
        metavar="KEY",
        help="require this key of clients (default: $DS4_API_KEY, which ps does not show)",
    )
    parser.add_argument(
        "--cors",
        type=_origins,
        action="extend",
        default=[],
        metavar="ORIGINS",
        help="also answer these web origins and their host names, comma-separated; * for all",
    )
    parser.add_argument(
        "--allow-model-management",
        action="store_true",
        help="let clients download and delete models, through /api/pull and /api/delete",
    )


def read_access(arguments: argparse.Namespace) -> "Access":
    from ds4.server.http.access import Access  # Late, so that --help answers at once.

    return Access(arguments.api_key, frozenset(arguments.cors), arguments.allow_model_management)


def _key(text: str) -> str:
    if not re.fullmatch("[!-~]+", text):
        raise argparse.ArgumentTypeError(
            "the key, here or in DS4_API_KEY, must be printable ASCII, without spaces and not empty"
        )
    return text


def _origins(text: str) -> list[str]:
    return [_origin(part.strip()) for part in text.split(",")]


def _origin(text: str) -> str:
    origin = text.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise argparse.ArgumentTypeError(
            f"needs origins such as https://chat.example.com, or *, not {text!r}"
        )
    # Browsers leave out a scheme's own port.
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)
