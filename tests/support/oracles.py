"""transformers on torch, the reference for the architectures that ds4 implements itself."""

import importlib
import os

import pytest


def require_torch():
    """torch, or else the test is skipped. With DS4_REQUIRE_ORACLES=1 it fails instead."""
    if os.environ.get("DS4_REQUIRE_ORACLES") == "1":
        return importlib.import_module("torch")
    return pytest.importorskip("torch", reason="needs torch: uv run --group oracle pytest")
