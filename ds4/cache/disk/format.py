"""One file: a run of a sequence's rows, or some layers of a mark. Needs no MLX."""

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ds4.tokens import Tokens, as_tokens

VERSION = "1"

Arrays = dict[str, NDArray[Any]]

_HEADER_BYTES = 1024
_HEADER_BYTES_PER_ARRAY = 160


class DamagedError(Exception):
    """The file is not what its name promises."""


class OtherVersionError(Exception):
    """Another release of ds4 wrote the file."""


@dataclass(frozen=True)
class Label:
    """What a file holds, and where that belongs."""

    model: str
    parent: str
    """The name of the file that this one goes on from, or the key if it is the first."""
    start: int
    """The position of the first row, or of the mark."""
    tokens: Tokens
    """One for each row. A mark has none."""
    states: int
    """How many of a mark's layers this file and its parents hold."""
    resumable: bool
    """Whether a sequence can go on from this file and its parents alone."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @cached_property
    def name(self) -> str:
        """A hash of the label. Through the parent's name it covers the key and earlier tokens."""
        return digest([self.parent, self.start, self.states, self.resumable], self.tokens.tobytes())


def digest(facts: object, data: bytes = b"") -> str:
    return hashlib.sha256(_json(facts).encode() + data).hexdigest()[:32]


def most_bytes(label: Label, layers: list[Any], arrays: Arrays) -> int:
    """A bound on the size of what `encode` makes."""
    texts = len(_json(_json(layers))) + len(_json(_json(label.model)))
    header = _HEADER_BYTES + _HEADER_BYTES_PER_ARRAY * len(arrays) + texts
    return header + 4 * len(label.tokens) + sum(array.nbytes for array in arrays.values())


def encode(label: Label, layers: list[Any], arrays: Arrays) -> bytes:
    facts = {name: getattr(label, name) for name in ("model", "parent", "start", "states")}
    metadata = {
        "ds4_checkpoint": VERSION,
        "label": _json(facts | {"resumable": label.resumable}),
        "layers": _json(layers),
    }
    arrays = {**arrays, "tokens": np.array(label.tokens, np.int32)}
    return safetensors.numpy.save(arrays, metadata | {"crc32": _checksum(metadata, arrays)})


def read_label(path: Path) -> Label:
    """Reads only the header and the tokens."""
    with _damage(), safe_open(path, framework="numpy") as file:
        metadata = file.metadata()
        if metadata["ds4_checkpoint"] != VERSION:
            raise OtherVersionError
        return _label(path, metadata, file.get_tensor("tokens"))


def read_content(path: Path) -> tuple[list[Any], Arrays]:
    data = path.read_bytes()
    with _damage():
        arrays = safetensors.numpy.load(data)
        # The library gives the metadata of a path but not of bytes, and a path could change.
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        if metadata.pop("crc32") != _checksum(metadata, arrays):
            raise DamagedError("its checksum is wrong")
        _label(path, metadata, arrays.pop("tokens"))
        return json.loads(metadata["layers"]), arrays


def _label(path: Path, metadata: Mapping[str, str], tokens: NDArray[Any]) -> Label:
    label = Label(tokens=as_tokens(tokens.tolist()), **json.loads(metadata["label"]))
    if label.name != path.stem:
        raise DamagedError("it holds other tokens than its name says")
    return label


def _checksum(metadata: Mapping[str, str], arrays: Arrays) -> str:
    types = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    checksum = zlib.crc32(_json([metadata, types]).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def _json(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


@contextmanager
def _damage() -> Iterator[None]:
    try:
        yield
    except (SafetensorError, ValueError, TypeError, LookupError, OverflowError) as error:
        raise DamagedError("it is cut off or malformed") from error
