"""Images that the terminal or a Python program supplies. The server never opens a file."""

import io
import os
from pathlib import Path

import PIL.Image
import PIL.ImageOps

from ds4.chat.conversation import Detail, Image
from ds4.chat.images.files import ImageFile
from ds4.errors import RequestError, os_errors

MAX_FILE_BYTES = 256 << 20


def local_image(given: object, place: str, detail: Detail = "auto") -> Image:
    """Takes a path, a file's bytes or a Pillow image. A bad header raises a RequestError.

    Errors name a file by its path, and anything else by `place`.
    """
    if isinstance(given, str | os.PathLike):
        place = os.fspath(given)
        given = _read(Path(place))
    elif isinstance(given, PIL.Image.Image):
        given = _as_png(given)
    if not isinstance(given, bytes | bytearray | memoryview):
        raise RequestError(f"{place} must be a path, a file's bytes or a Pillow image", place)
    image = Image(bytes(given), place, detail)
    ImageFile.read(image)
    return image


def _read(path: Path) -> bytes:
    with os_errors("read", path, RequestError), path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise RequestError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB")
    return data


def _as_png(picture: PIL.Image.Image) -> bytes:
    picture, file = PIL.ImageOps.exif_transpose(picture), io.BytesIO()
    if picture.mode not in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA"):
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()
