"""The arithmetic and the refusals of scripts.performance."""

import contextlib

import pytest

from ds4.bench.client.client import Client
from ds4.bench.client.endpoint import Endpoint
from ds4.bench.errors import BenchError
from scripts.performance.peer import Peer
from scripts.performance.results import Result, interleaved
from tests.bench.fake_server import fake_server


@pytest.mark.parametrize(
    ("result", "row"),
    [
        (
            Result("rate", "tok/s", [30, 90, 60], [100, 100, 80], at_least=0.6),
            "| rate | 60.0 tok/s | 100 tok/s | 0.75 | 0.30 to 0.90 in 3 | ≥ 0.6 | pass |",
        ),
        (
            Result("wait", "s", [0.5], [2.499], at_least=5),
            "| wait | 500 ms | 2.50 s | 4.998 | one run | ≥ 5 | miss |",
        ),
        (
            Result("peak", "bytes", [3 << 29], [1 << 29], at_most=1),
            "| peak | 1.50 GiB | 512 MiB | 3.000 | one run | ≤ 1 | miss |",
        ),
        (
            Result("free", "tok/s", [1], [2]),
            "| free | 1.00 tok/s | 2.00 tok/s | 0.50 | one run |  |  |",
        ),
    ],
)
def test_rows(result, row):
    assert result.row() == row


def test_repeats_take_turns_to_go_first():
    clock = iter(range(6))
    assert interleaved(3, lambda: next(clock), lambda: next(clock)) == [[0, 3, 4], [1, 2, 5]]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"claims_cached": True}, "in its cache"),
        ({"sabotage": lambda handler, _: handler.reply(500, "down")}, "HTTP 500: down"),
        ({}, "too early to be timed"),
    ],
)
def test_a_doubtful_reply_ends_the_part(tiny_model, fault, cause):
    with (
        fake_server(token_seconds=0, **fault) as server,
        contextlib.closing(Client(Endpoint.parse(server.url), 60)) as client,
        pytest.raises(BenchError, match=cause),
    ):
        Peer("fake", client, 0, tiny_model().tokenizer).complete(1, 100, 64)
