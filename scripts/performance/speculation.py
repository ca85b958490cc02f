"""The parts that measure ds4's default speculation against none."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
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

_PAIRS_PER_START = 4
"""A process can be a few percent slower than its twin for all its life, so both are replaced."""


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
    rates: dict[tuple[_Case, str], list[float]] = defaultdict(list)
    shares: dict[_Case, list[float]] = defaultdict(list)
    kinds = ["auto", "none"]
    for done in range(0, repeats, _PAIRS_PER_START):
        count = min(_PAIRS_PER_START, repeats - done)
        waves = {case: [_wave(setup, case) for _ in range(count)] for case in cases}
        # With a memory limit, the model may not fit twice.
        for together in [[kind] for kind in kinds] if setup.memory_mb else [kinds]:
            for case, kind, wave in _play(setup, together, waves):
                rates[case, kind].append(_rate(wave))
                if kind == "auto":
                    shares[case] += [reply.drafted_percent or 0 for reply in wave]
        kinds.reverse()
    for case in cases:
        name, _, _, target = case
        share = statistics.mean(shares[case])
        label = f"{name}, `--spec-type auto` against `none` ({share:.0f}% from drafts)"
        yield Result(label, "tok/s", rates[case, "auto"], rates[case, "none"], target)


def _wave(setup: Setup, case: _Case) -> list[Prompt]:
    _, task, callers, _ = case
    return [Prompt(user(task()), setup.sizes.reply) for _ in range(callers)]


def _play(
    setup: Setup, kinds: list[str], waves: dict[_Case, list[list[Prompt]]]
) -> Iterator[tuple[_Case, str, list[TimedReply]]]:
    """Starts a server for each kind of speculation, and sends each wave to all of them in turn."""
    with ExitStack() as stack:
        peers = [stack.enter_context(setup.ds4(setup.model, speculation=kind)) for kind in kinds]
        for peer in peers:
            peer.check_answer()
        for case, own in waves.items():
            trials = (partial(_next_wave, peer, iter(own)) for peer in peers)
            for kind, replies in zip(kinds, interleaved(len(own), *trials), strict=True):
                yield from ((case, kind, wave) for wave in replies)


def _next_wave(peer: Peer, waves: Iterator[list[Prompt]]) -> list[TimedReply]:
    wave = peer.send(*next(waves))
    if any(reply.pooled_tokens for reply in wave):
        raise BenchError(f"{peer.name} drafted from an earlier request")
    return wave


def _rate(wave: list[TimedReply]) -> float:
    return total_rate(wave) if wave[1:] else known(wave[0].decode_rate)
