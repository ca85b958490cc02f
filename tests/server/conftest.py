import pytest

from tests.server.deployment import CITY, deploy
from tests.support.script import Script

ODD_TEXT = ("Knock", b"\xe2", b"\x82", b"\xac", "\u2028", b"\xff", " quoth")


@pytest.fixture(scope="module")
def talker(tiny_model):
    """Thinks and answers, in a context of 1024 tokens."""
    model = tiny_model(script=Script(chains=(ODD_TEXT,)))
    with deploy(model, context=1024) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def caller(tiny_model):
    """Thinks and calls get_weather, then answers once it has the result."""
    model = tiny_model(script=Script(call=("get_weather", CITY)))
    with deploy(model) as deployment:
        yield deployment
