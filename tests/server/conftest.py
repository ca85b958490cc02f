import shutil

import pytest

from tests.server.deployment import CITY, deploy
from tests.server.several import HEAVY, ONE_AT_A_TIME, several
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


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    """Two thinking models that can be told apart by their answers, and one that calls a tool."""
    root = tmp_path_factory.mktemp("models")
    scripts = {
        "first": Script(answer=("Ahoy", " matey!")),
        "second": Script(answer=("Howdy", " partner!")),
        "caller": Script(call=("get_weather", CITY)),
    }
    for seed, (name, script) in enumerate(scripts.items()):
        shutil.copytree(tiny_model(script=script, config=HEAVY, seed=seed).path, root / name)
    return root


# Neither outlives its test, since all the models of a process draw on one budget.
@pytest.fixture
def roomy(folder):
    with several(folder) as server:
        yield server


@pytest.fixture
def tight(folder):
    with several(folder, memory_mb=ONE_AT_A_TIME, keep_alive=0.02) as server:
        yield server
