"""A suite is a function from a Bench to a Section. To add one, list it here."""

from collections.abc import Callable

from ds4.bench.harness.bench import Bench
from ds4.bench.report import Section
from ds4.bench.suites import (
    agent,
    cliff,
    concurrency,
    length,
    next_turn,
    speculation,
    sustained,
    thinking,
)

SUITES: dict[str, Callable[[Bench], Section]] = {
    "length": length.run,
    "concurrency": concurrency.run,
    "thinking": thinking.run,
    "cliff": cliff.run,
    "next-turn": next_turn.run,
    "agent": agent.run,
    "speculation": speculation.run,
    "sustained": sustained.run,
}
