"""The published packages that are the reference for the networks which ds4 implements itself."""

import importlib
import os

import pytest


def require_oracle(module: str):
    """The module, or else the test is skipped. With DS4_REQUIRE_ORACLES=1 it fails instead."""
    if os.environ.get("DS4_REQUIRE_ORACLES") == "1":
        return importlib.import_module(module)
    package = module.partition(".")[0]
    return pytest.importorskip(module, reason=f"needs {package}: uv run --group oracle pytest")


def require_torch():
    return require_oracle("torch")
