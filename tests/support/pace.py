"""Keeps the suite short, without changing what any test checks. tests/conftest.py loads it."""

import gc
import os
import sys
from contextlib import suppress

import pytest

# Many tests start a process, and each would otherwise compile transformers afresh.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# MLX wakes its CPU thread for each op. Under this policy a woken thread does not interrupt the one
# that is queueing ops, which nearly halves a tiny model's time. Threads and children inherit it.
if sys.platform == "linux":
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# Python's default of 700 new objects makes it look for cycles far more often than tests make any.
gc.set_threshold(20_000)
_FREEZE, _UNFREEZE = gc.freeze, gc.unfreeze

LONGEST_FILES = (
    "tests/bench/test_step_costs.py",
    "tests/server/test_models.py",
    "tests/test_real_model.py",
    "tests/cluster/",
    "tests/page/",
    "tests/cache/",
    "tests/cli/",
    "tests/kernels/",
    "tests/metal/",
    "tests/model/library/",
    "tests/robustness/",
)
"""These start first, so that no worker begins a long file when the others are nearly done."""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the tests makes half a million objects and little garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_collection_modifyitems(items):
    def rank(item):
        places = (n for n, start in enumerate(LONGEST_FILES) if item.nodeid.startswith(start))
        return next(places, len(LONGEST_FILES))

    items.sort(key=rank)


@pytest.fixture(scope="module", autouse=True)
def _freeze_older_objects():
    """Hides what was there before a test file from the garbage collector.

    An engine collects when it closes, and walking all the tests and SDKs would take it longer than
    most tests run. Whatever the file itself makes is collected as usual.

    ds4 also freezes and unfreezes, only to shorten collections. Unfreezing would expose the older
    objects again, so both do nothing unless a test asks for `real_freezing`.
    """
    gc.collect()
    _FREEZE()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "freeze", lambda: None)
        patch.setattr(gc, "unfreeze", lambda: None)
        yield


@pytest.fixture
def real_freezing():
    """For a test that memory is freed, which an object that ds4 left frozen would prevent."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "freeze", _FREEZE)
        patch.setattr(gc, "unfreeze", _UNFREEZE)
        yield
    _UNFREEZE()
    gc.collect()
    _FREEZE()
