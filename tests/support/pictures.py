"""Image files for tests."""

import base64
import io

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest

from ds4.chat.images.files import ImageFile


def saved(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def noise(seed, size=(96, 64)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return PIL.Image.fromarray(pixels)


def drawn(colour, shape="circle", size=(384, 384)):
    picture = PIL.Image.new("RGB", size, "white")
    pen, box = PIL.ImageDraw.Draw(picture), [side * k // 5 for k in (1, 4) for side in size]
    (pen.ellipse if shape == "circle" else pen.rectangle)(box, fill=colour)
    return picture


def in_base64(data):
    return base64.b64encode(data).decode()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{in_base64(data)}"


@pytest.fixture
def decoded(monkeypatch):
    """The bytes of each file that is decoded during the test."""
    files, decode = [], ImageFile.decode
    monkeypatch.setattr(ImageFile, "decode", lambda *a: files.append(a[0].data) or decode(*a))
    return files
