"""The parts that measure ds4's default speculation against none."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

from ds4.bench.client.exchange import Prompt, TimedReply, user
from ds4.bench.errors import BenchError
from ds4.bench.suites import tasks
from ds4.bench.suites.concurrency import total_rate
from scripts.performance.peer import Peer, known
from scripts.performance.results import Result, interleaved
from scripts.performance.setup import Setup
from scripts.performance.throughput import STREAMS

_Case = tuple[str, Callable[[], str], int, float]
"""A row's name, its task, how many callers send one at once, and its target."""


def edit(setup: Setup) -> Iterator[Result]:
    return _compare(setup, setup.sizes.repeats, ("Decode of a code edit", tasks.code_edit, 1, 1.5))


def numbered_edit(setup: Setup) -> Iterator[Result]:
    case = ("Decode of an edit from a numbered listing", tasks.numbered_edit, 1, 3.0)
    return _compare(setup, setup.sizes.repeats, case)


def prose(setup: Setup) -> Iterator[Result]:
    alone = ("Decode of prose", tasks.story, 1, 0.99)
    together = (f"Total of {STREAMS} streams of prose", tasks.story, STREAMS, 0.97)
    return _compare(setup, setup.sizes.close_repeats, alone, together)


def _compare(setup: Setup, repeats: int, *cases: _Case) -> Iterator[Result]:
    """Both servers get the same prompts, each of which a server sees once."""
    with setup.ds4(setup.model, speculation="auto") as auto, setup.ds4(setup.model) as none:
        for peer in (auto, none):
            peer.check_answer()
        for name, task, callers, target in cases:
            waves = [
                [Prompt(user(task()), setup.sizes.reply) for _ in range(callers)]
                for _ in range(repeats)
            ]
            trials = (partial(_next_wave, peer, iter(waves)) for peer in (auto, none))
            drafted, plain = interleaved(repeats, *trials)
            share = statistics.mean(
                reply.drafted_percent or 0 for wave in drafted for reply in wave
            )
            label = f"{name}, `--spec-type auto` against `none` ({share:.0f}% from drafts)"
            yield Result(label, "tok/s", [*map(_rate, drafted)], [*map(_rate, plain)], target)


def _next_wave(peer: Peer, waves: Iterator[list[Prompt]]) -> list[TimedReply]:
    wave = peer.send(*next(waves))
    if any(reply.pooled_tokens for reply in wave):
        raise BenchError(f"{peer.name} drafted from an earlier request")
    return wave


def _rate(wave: list[TimedReply]) -> float:
    return total_rate(wave) if wave[1:] else known(wave[0].decode_rate)
