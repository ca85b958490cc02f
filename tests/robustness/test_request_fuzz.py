"""No request body gets a 500, breaks its stream or harms the engine."""

import json
import logging
from collections import Counter

import pytest
from hypothesis import given

from tests.robustness.bodies import ROUTES, near_valid
from tests.robustness.fuzzing import examples
from tests.server.deployment import ANSWER, deploy
from tests.support.script import Script


@pytest.fixture(scope="module")
def deployment(tiny_model):
    model = tiny_model(script=Script(), config={"num_hidden_layers": 1})
    with deploy(model, context=1024, max_tokens=12, kv_disk_space_mb=0) as deployment:
        yield deployment


def not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


@pytest.mark.parametrize("path", ROUTES)
def test_a_nearly_valid_body_is_served_or_refused(deployment, path, caplog):
    statuses = Counter()
    caplog.set_level(logging.ERROR)

    @examples(25)
    @given(near_valid(path))
    def send(body):
        caplog.clear()
        response = deployment.http.post(path, content=json.dumps(body))
        statuses[response.status_code] += 1
        assert response.status_code in (200, 400), response.text
        lines = (line.removeprefix("data: ") for line in response.content.decode().split("\n"))
        frames = [json.loads(line, parse_constant=not_json) for line in lines if line[:1] == "{"]
        failed = frames[-1].get("error") or frames[-1].get("type") == "response.failed"
        assert bool(failed) == (response.status_code == 400), response.text
        assert not caplog.records

    send()
    assert statuses[200], "no body got as far as the model"
    assert statuses[400], "no body was wrong"
    assert deployment.post("/v1/completions")["choices"][0]["text"] == ANSWER
    assert deployment.http.get("/health").status_code == 200
    assert not caplog.records
