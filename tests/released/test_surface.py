"""Programs written against the release keep working."""

import pytest

from tests.released.exchanges import EXCHANGES, SCRIPT, missing, reply_facts
from tests.released.programs import COMMANDS, flag_facts, python_facts
from tests.released.samples import recorded
from tests.server.deployment import deploy


@pytest.fixture(scope="module")
def server(tiny_model):
    with deploy(tiny_model(script=SCRIPT)) as deployment:
        yield deployment


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_still_taken(command):
    assert not missing(recorded("programs")["flags"][command], flag_facts(command))


def test_python_names_and_signatures_still_fit():
    assert not missing(recorded("programs")["python"], python_facts())


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_every_route_still_answers_with_its_fields(server, exchange):
    assert not missing(recorded("replies")[exchange], reply_facts(server.http, exchange))
