"""Token sequences in a form that is compact and quick to compare."""

import hashlib
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Tokens: TypeAlias = "array[int]"

VisionFamily = Literal["smolvlm", "qwen3_5", "gemma4"]


@dataclass(frozen=True, kw_only=True, eq=False)
class ImageRows:
    """An unbroken run of placeholder tokens, and the picture that fills it: an image or a tile."""

    start: int
    """The position of the first placeholder."""
    grid: tuple[int, int]
    """Its height and width in placeholders."""
    digest: bytes
    """Differs whenever the pixels do, and is known without decoding them."""
    pixels: Callable[[], NDArray[np.uint8]]
    """Gives RGB as [height, width, 3], resized for the grid and not normalized.

    The engine calls it on a worker thread, and only if the cache lacks some of these rows.
    A Ds4Error from it fails the request with that error.
    """

    @property
    def end(self) -> int:
        return self.start + self.grid[0] * self.grid[1]

    def keys(self) -> Tokens:
        """A negative key for each row, each a different part of one hash."""
        stream = hashlib.shake_128(repr(self.grid).encode() + self.digest)
        words = np.frombuffer(stream.digest(4 * (self.end - self.start)), "<i4")
        # They are even, because the disk tier gives -1 a meaning of its own.
        return as_tokens((words & np.int32(-2) | np.int32(-(2**31))).tolist())


class ModelInput:
    """The tokens that the model reads, and for each the key that the cache compares.

    A text token is its own key. Where one placeholder token stands for varying content, such as
    part of an image, its key is a negative number that identifies the content.
    """

    __slots__ = ("images", "keys", "tokens")

    def __init__(
        self,
        tokens: Iterable[int],
        keys: Iterable[int] | None = None,
        images: Iterable[ImageRows] = (),
    ) -> None:
        """`images` are in order and lie wholly inside the tokens. They supply their own keys."""
        self.tokens = as_tokens(tokens)
        self.keys = as_tokens(self.tokens if keys is None else keys)
        self.images = tuple(images)
        for image in self.images if keys is None else ():
            self.keys[image.start : image.end] = image.keys()
        if len(self.keys) != len(self.tokens):
            raise ValueError(f"{len(self.tokens)} tokens cannot have {len(self.keys)} keys")

    @classmethod
    def copy_of(cls, source: "Iterable[int] | ModelInput") -> "ModelInput":
        if isinstance(source, ModelInput):
            return cls(source.tokens, source.keys, source.images)
        return cls(source)

    def __len__(self) -> int:
        return len(self.tokens)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.keys.append(token)


def as_tokens(ids: Iterable[int]) -> Tokens:
    return array("i", ids)


def common_prefix(first: Tokens, second: Tokens) -> int:
    """How many leading items are equal."""
    length = min(len(first), len(second))
    if length == 0:
        return 0
    differs = np.frombuffer(first, np.intc, length) != np.frombuffer(second, np.intc, length)
    position = int(differs.argmax())
    return position if differs[position] else length


def starts_with(tokens: Tokens, prefix: Tokens) -> bool:
    return common_prefix(tokens, prefix) == len(prefix)
