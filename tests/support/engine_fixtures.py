"""Fixtures for tests that drive the engine. tests/conftest.py loads them."""

import pytest

from ds4.model import device
from ds4.model.forward.runner import Runner
from tests.support.architectures import CACHE_KINDS
from tests.support.driving import Driver


@pytest.fixture(params=CACHE_KINDS.values(), ids=CACHE_KINDS)
def architecture(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["in_step", "overlapped"])
def overlap(request, monkeypatch):
    """Runs a test with a CPU's settings and with a Mac's."""
    if device.overlaps_steps() != request.param:
        monkeypatch.setenv("DS4_MAC_SETTINGS", "cpu" if request.param else "off")
    return request.param


@pytest.fixture
def drive(tiny_model):
    """Starts engines on tiny models with a random head, and closes them."""
    drivers = []

    def start(architecture="qwen3", config=None, **settings):
        drivers.append(
            Driver(tiny_model(architecture, script=None, config=config).path, **settings)
        )
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.close()


@pytest.fixture
def steps(monkeypatch):
    """The span lengths of every forward pass."""
    seen, forward = [], Runner.forward

    def spy(self, spans):
        seen.append([len(span) for span in spans])
        return forward(self, spans)

    monkeypatch.setattr(Runner, "forward", spy)
    return seen
