"""Reads a prompt file, however an editor saved it."""

import codecs
from pathlib import Path

from ds4.errors import Ds4Error

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_prompt(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise Ds4Error(f"cannot read {path}: {error.strerror}") from error
    text = decode_prompt(data, str(path))
    if not text.strip():
        raise Ds4Error(f"{path} is empty")
    return text


def decode_prompt(data: bytes, source: str) -> str:
    """`source` names the file or pipe in errors."""
    encoding = _encoding(data)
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
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows in the high bytes of its spaces and line ends, which are zero.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > 4 * min(even, odd) + max(4, len(data) / 50):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
