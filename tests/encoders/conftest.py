import shutil
from contextlib import ExitStack, closing
from functools import cache

import pytest

from ds4.service.startup import start_any
from ds4.settings import Settings
from tests.support.encoders import build_encoder


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """`build_encoder` without its first argument. Equal arguments share a folder: only read it."""

    @cache
    def build(family="bert", reranker=False):
        name = f"tiny-{family}-{'ranker' if reranker else 'embedder'}"
        return build_encoder(tmp_path_factory.mktemp("encoder") / name, family, reranker)

    return build


@pytest.fixture
def copy_of(tiny_encoder, tmp_path):
    """Like `tiny_encoder`, in a folder that the test may change."""
    return lambda *args, name="my-model": shutil.copytree(tiny_encoder(*args), tmp_path / name)


@pytest.fixture
def opened():
    """Loads a folder for the length of the test."""
    with ExitStack() as stack:

        def load(folder, **settings):
            service = start_any(Settings(model=str(folder), threads=1, **settings))
            return stack.enter_context(closing(service))

        yield load
