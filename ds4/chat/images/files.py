"""Reads an image's header, and decodes it to upright RGB. Nothing is fetched or opened."""

import base64
import hashlib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote

import numpy as np
import PIL.Image
from PIL.ExifTags import Base as ExifTag
from PIL.Image import Transpose

from ds4.cancellation import check_cancelled
from ds4.chat.conversation import Image
from ds4.errors import Ds4Error, RequestError

MAX_PIXELS = 80_000_000
"""Above a phone's 48-megapixel photos and panoramas. Decoding takes about 4 bytes for each."""
MAX_SIDE_PIXELS = 65_535

Size = tuple[int, int]
"""Width and height in pixels."""

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP|GIF8", re.DOTALL)
_HEIC_SIGNATURE = re.compile(rb"....ftyp(?:he[iv][cmsx]|m[is]f1)", re.DOTALL)
_DATA_URL = re.compile(r"\s*data:[^,]{0,256},", re.IGNORECASE)
# Base64 has none of these characters, and only a JPEG's starts with a slash.
_URL_OR_PATH = re.compile(r"(?!/9j/)/|.{0,4096}?[:.~\\]")
_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
"""What undoes each EXIF orientation. From 5 on, width and height change places."""
_LIMIT = f"{MAX_PIXELS // 10**6} megapixels and {MAX_SIDE_PIXELS} pixels a side"


@dataclass(frozen=True)
class ImageFile:
    """Each fault of a file is a RequestError that names its `place` in the request."""

    data: bytes = field(repr=False)
    place: str
    digest: bytes
    size: Size
    """As the image is shown, after its EXIF rotation."""
    orientation: int

    @classmethod
    def read(cls, image: Image) -> Self:
        """Reads only the header. The format is told from the bytes, never from a media type."""
        data = _inline_bytes(image)
        with _opened(data, image.place) as opened:
            (width, height), orientation = opened.size, _orientation(opened)
        if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE_PIXELS:
            problem = f"the image is {width} by {height} pixels, and the limit is {_LIMIT}"
            raise _fault(image.place, problem)
        size = (height, width) if orientation >= 5 else (width, height)
        return cls(data, image.place, hashlib.sha256(data).digest(), size, orientation)

    def decode(self, least: Size) -> PIL.Image.Image:
        """The first frame as upright RGB, on white where it is transparent.

        Where the format allows, it is decoded at a reduced size that still covers `least`.
        """
        with _opened(self.data, self.place) as opened:
            opened.draft(None, (least[1], least[0]) if self.orientation >= 5 else least)
            opened.load()
            picture = _as_rgb(opened)
        turn = _UPRIGHT.get(self.orientation)
        return picture if turn is None else picture.transpose(turn)


def _inline_bytes(image: Image) -> bytes:
    text = image.source
    if isinstance(text, bytes):
        return text
    if header := _DATA_URL.match(text or ""):
        text = unquote((text or "")[header.end() :])
    elif text is None or _URL_OR_PATH.match(text):
        problem = "only inline image data is read, never a URL, a path or a file id: send base64"
        raise _fault(image.place, problem)
    try:
        # Line breaks, the URL-safe alphabet and missing padding all come from real encoders.
        return base64.urlsafe_b64decode(text + "==")
    except ValueError:
        raise _fault(image.place, "the image's data is not valid base64") from None


class _CancellableBytes(io.BytesIO):
    """Decoders read a block at a time, so a decode ends soon after its client has left."""

    def read(self, size: int | None = -1) -> bytes:
        check_cancelled()
        return super().read(size)


@contextmanager
def _opened(data: bytes, place: str) -> Iterator[PIL.Image.Image]:
    formats: tuple[str, ...] = _FORMATS
    if _HEIC_SIGNATURE.match(data):
        try:
            from pillow_heif import register_heif_opener
        except ImportError:
            raise _fault(place, "HEIC images need the extra: install ds4[heic]") from None
        register_heif_opener()
        formats = ("HEIF",)
    elif not _SIGNATURE.match(data):
        problem = "the data is not a PNG, JPEG, WebP, GIF or HEIC image"
        raise _fault(place, problem if data else "the image is empty")
    try:
        yield PIL.Image.open(_CancellableBytes(data), formats=formats)
    except (Ds4Error, MemoryError):
        raise
    except PIL.Image.DecompressionBombError:
        raise _fault(place, f"the image is too large: the limit is {_LIMIT}") from None
    except PIL.UnidentifiedImageError:
        raise _fault(place, "the image is damaged: its header cannot be read") from None
    except Exception as error:  # Each decoder has its own kinds of exception for a bad file.
        raise _fault(place, f"the image is damaged: {' '.join(str(error).split())}") from error


def _orientation(opened: PIL.Image.Image) -> int:
    """Viewers show an image whose EXIF data is broken as it is stored, and so does this."""
    with suppress(Exception):
        # PNG's own method would decode the whole image, to look for data behind the pixels.
        orientation = PIL.Image.Image.getexif(opened).get(ExifTag.Orientation, 1)
        return int(orientation) if orientation in _UPRIGHT else 1
    return 1


def _as_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255, which makes nearly all of it white.
        levels = np.asarray(picture)
        grey = (levels >> 8).astype(np.uint8)
        grey[levels == picture.info.get("transparency", -1)] = 255
        picture = PIL.Image.fromarray(grey)
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    picture = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    page = PIL.Image.new("RGB", picture.size, "white")
    page.paste(picture, mask=picture)
    return page


def _fault(place: str, problem: str) -> RequestError:
    return RequestError(f"{place}: {problem}", place)
