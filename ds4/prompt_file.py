"""Reads a prompt file, however an editor saved it."""

import re
from pathlib import Path

from ds4.errors import Ds4Error, os_errors

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_UNPRINTABLE = re.compile("[\x00-\x06\x0e-\x1a\x1c-\x1f]")


def read_prompt(path: Path) -> str:
    with os_errors("read", path):
        data = path.read_bytes()
    text = decode_prompt(data, str(path))
    if not text.strip():
        raise Ds4Error(f"{path} is empty")
    return text


def decode_prompt(data: bytes, source: str) -> str:
    """Returns the text with Unix line ends. `source` names the file or pipe in errors."""
    import chardet  # Imported late, since it would slow the start of every command.

    found = chardet.detect(data, include_encodings=_UNICODE, no_match_encoding="utf-8")
    encoding = found["encoding"] or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding).count("\n") + 1
        raise Ds4Error(
            f"{source}, line {line}: byte 0x{data[error.start]:02x} is not valid"
            f" {encoding.upper()}. Save the file as UTF-8."
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise Ds4Error(f"{source} is not plain text: line {line} holds a NUL byte")
    if 3 * len(_UNPRINTABLE.findall(text)) > len(text):
        raise Ds4Error(f"{source} is full of control characters. Save the file as UTF-8.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
