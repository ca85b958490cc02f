import pytest

from tests.support.driving import Driver
from tests.support.vision import FAMILIES
from tests.vision.scenes import Scene


@pytest.fixture(params=FAMILIES)
def scene(request, vision_model):
    return Scene(vision_model, request.param)


@pytest.fixture
def serve():
    """Starts engines on folders, and closes them."""
    drivers = []

    def start(folder, **settings):
        drivers.append(Driver(folder, **settings))
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.close()
