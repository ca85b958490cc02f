"""SmolVLM-256M looks at drawn pictures, through each API."""

import json
from types import SimpleNamespace

import pytest

from tests.server.deployment import deploy
from tests.server.showing import converse
from tests.support.pictures import drawn, saved
from tests.support.trained import download
from tests.support.vision import SMOLVLM

pytestmark = pytest.mark.trained
QUESTIONS = ["What color is the shape? Answer in one word.", "Is it a circle or a square?"]


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    """With one tile for an image, since two of the APIs cannot ask for a low detail."""
    folder = tmp_path_factory.mktemp("smolvlm")
    for file in download(SMOLVLM).iterdir():
        if file.name == "preprocessor_config.json":
            settings = json.loads(file.read_text()) | {"do_image_splitting": False}
            (folder / file.name).write_text(json.dumps(settings))
        else:
            (folder / file.name).symlink_to(file)
    model = SimpleNamespace(path=folder)
    with deploy(model, kernels="auto", memory_mb=2000, threads=1) as deployment:
        yield deployment


@pytest.mark.parametrize(
    ("api", "format", "shape", "colours"),
    [
        ("chat", "PNG", "circle", ["red", "blue", "green"]),
        ("responses", "JPEG", "square", ["blue", "green", "red"]),
        ("anthropic", "WEBP", "circle", ["green", "yellow", "blue"]),
        ("ollama", "GIF", "square", ["yellow", "red", "black"]),
    ],
)
def test_it_names_colours_and_shapes(smolvlm, decoded, api, format, shape, colours):
    files = [saved(drawn(colour, shape), format) for colour in colours]
    answers = converse(smolvlm, api, decoded, files, QUESTIONS, rows=64, limit=16)
    expected = [colours[0], shape, *colours[1:]]
    assert all(word in text.lower() for word, text in zip(expected, answers, strict=True)), answers
