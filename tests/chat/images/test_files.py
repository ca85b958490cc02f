"""Image files as people have them."""

import base64
import struct
import sys
import threading
import zlib

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
import pillow_heif
import pytest

from ds4.cancellation import AbandonedError, cancellable
from ds4.chat.conversation import Image
from ds4.chat.images import files
from ds4.chat.images.files import ImageFile
from ds4.errors import RequestError
from tests.support.pictures import data_url, in_base64, noise, saved

pillow_heif.register_heif_opener()
CORNERS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [255, 255, 255]]], np.uint8)
SCENE = PIL.Image.fromarray(CORNERS).resize((96, 64), PIL.Image.Resampling.NEAREST)
PNG = saved(SCENE)


def read(source):
    return ImageFile.read(Image(source, "here"))


def assert_shows(source, expected=SCENE, tolerance=0):
    file = read(source)
    picture = file.decode(file.size)
    assert (file.size, picture.size, picture.mode) == (expected.size, expected.size, "RGB")
    difference = np.asarray(picture, int) - np.asarray(expected.convert("RGB"), int)
    assert np.abs(difference).mean() <= tolerance


def refusal(source):
    with pytest.raises(RequestError, match=r"^here: ") as caught:
        read(source).decode((96, 64))
    assert caught.value.field == "here"
    return str(caught.value)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"exif": b"Exif\0\0broken"}),
        ("CMYK", "JPEG", {}),
        ("RGB", "MPO", {"save_all": True, "append_images": [noise(0)]}),
        ("RGB", "WEBP", {}),
        ("RGB", "WEBP", {"save_all": True, "append_images": [noise(0)]}),
        ("RGB", "GIF", {"save_all": True, "append_images": [noise(0)]}),
        ("RGB", "PNG", {"save_all": True, "append_images": [noise(0)]}),
        ("RGB", "HEIF", {}),
    ],
)
def test_each_format_gives_its_first_frame(mode, format, options):
    assert_shows(saved(SCENE.convert(mode), format, **options), tolerance=4)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_rotated_photo_is_upright(format, orientation):
    stored = SCENE.copy()
    stored.getexif()[0x0112] = orientation
    data = saved(stored, format, exif=stored.getexif().tobytes())
    assert_shows(data, PIL.ImageOps.exif_transpose(stored), tolerance=4)


def test_transparency_is_white():
    pixels = np.array(SCENE.convert("RGBA"))
    pixels[32:, 48:] = 0
    clear = PIL.Image.fromarray(pixels)
    for data in (saved(clear), saved(clear, "WEBP", lossless=True), saved(clear, "GIF")):
        assert_shows(data)
    assert_shows(saved(clear.convert("RGB"), transparency=(0, 0, 0)))
    assert_shows(saved(clear.convert("LA")), SCENE.convert("L"))


def test_grey_keeps_its_levels_in_8_and_16_bits():
    grey = SCENE.convert("L")
    assert_shows(saved(grey), grey)
    assert_shows(saved(PIL.Image.fromarray(np.asarray(grey, np.uint16) * 257)), grey)


def test_every_spelling_of_the_bytes_is_the_same_image():
    data = saved(noise(1), "JPEG")
    spellings = [
        in_base64(data),
        data_url(data, "image/png"),
        data_url(data, "application/octet-stream;charset=utf-8"),
        data_url(data).replace("+", "%2B").replace("=", "%3D"),
        base64.encodebytes(data).decode(),
        base64.urlsafe_b64encode(data).decode().rstrip("="),
    ]
    assert {read(each).digest for each in spellings} == {read(data).digest}


def test_a_reference_is_refused_even_if_the_file_exists(tmp_path):
    (path := tmp_path / "cat.png").write_bytes(PNG)
    for source in (str(path), path.as_uri(), "https://example.invalid/a", "cat.png", "~/a", None):
        assert "never a URL, a path" in refusal(source)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "is empty"),
        ("data:image/png;base64,abcde", "not valid base64"),
        ("é", "not valid base64"),
        (b"<svg></svg>", "not a PNG, JPEG, WebP, GIF or HEIC"),
        (saved(SCENE, "TIFF"), "not a PNG"),
        (PNG[:20], "damaged"),
    ],
    ids=range(6),
)
def test_other_data_is_refused_with_its_cause(source, cause):
    assert cause in refusal(source)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "HEIF"])
def test_a_cut_file_is_damaged(format):
    data = saved(noise(2), format)
    assert "damaged" in refusal(data[: len(data) * 2 // 3])


def test_heic_names_its_extra(monkeypatch):
    data = saved(SCENE, "HEIF")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert "ds4[heic]" in refusal(data)


@pytest.mark.parametrize("size", [(9000, 9000), (70_000, 2), (60_000, 60_000)])
def test_the_pixel_limit_is_checked_from_the_header(size):
    header = b"IHDR" + struct.pack(">II", *size) + PNG[24:29]
    with pytest.raises(RequestError, match="the limit is 80 megapixels"):
        read(PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:])


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_reading_the_header_decodes_nothing(monkeypatch, format):
    data, loads = saved(SCENE, format), []
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", loads.append)
    assert (read(data).size, loads) == (SCENE.size, [])


def test_a_large_jpeg_is_decoded_small():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    file = read(saved(SCENE.resize((1600, 800)), "JPEG", exif=exif))
    assert file.decode((200, 400)).size == (200, 400)


def test_a_decode_ends_when_its_client_leaves(monkeypatch):
    file, left, blocks = read(saved(noise(3, (600, 600)))), threading.Event(), []
    read_block = files._CancellableBytes.read

    def leave_at_the_pixels(self, size=-1):
        blocks.append(read_block(self, size))
        if len(blocks[-1]) > 1000:
            left.set()
        return blocks[-1]

    monkeypatch.setattr(files._CancellableBytes, "read", leave_at_the_pixels)
    with cancellable(left), pytest.raises(AbandonedError):
        file.decode(file.size)
    assert sum(map(len, blocks)) < len(file.data) / 4
