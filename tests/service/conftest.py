import pytest

from ds4.service.startup import start
from ds4.settings import Settings, Speculation


@pytest.fixture
def serve():
    """Starts services without speculation, so that forwarded tokens can be counted."""
    services = []

    def start_one(model, **settings):
        settings = {"kernels": "off", "speculation": Speculation(types=("none",)), **settings}
        services.append(start(Settings(model=str(model.path), **settings)))
        return services[-1]

    yield start_one
    for service in services:
        service.close()
