"""Default speculation against none, on the clock of a modelled GPU. It measures no real speed.

The real engine runs with a Mac's overlap on a tiny model, and is made to give the tokens of a
recorded reply. Its clock moves only by the model below, so the gate decides as it would on a
machine with those costs, and the result is the same on any machine.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest

import ds4
from ds4.engine import executor
from ds4.engine import sequence as sequences
from ds4.engine.drafts import drafting
from ds4.engine.request import Token
from ds4.engine.sampling.sampler import Drawn
from ds4.model.forward.runner import Runner
from ds4.model.source.find import find_model
from ds4.model.source.tokenizer import load_tokenizer
from ds4.settings import Speculation
from ds4.speculate.speculator import Speculator
from tests.support.driving import Driver
from tests.support.tiny import build_model
from tests.support.trained import SMOLLM2

TINY_CONFIG = {"vocab_size": 1024, "num_hidden_layers": 1}
LOOKUP_SECONDS = 190e-6
"""The host's time to look for a draft, as measured on x86 with a few hundred tokens of history."""

_QUESTIONS = (
    "Write a story about a lighthouse keeper.",
    "Explain why the sky is blue.",
    "What were the causes of the French Revolution?",
)


@dataclass(frozen=True)
class Machine:
    tokens_per_second: float
    """Of the device alone."""
    host_share: float
    """The host's time to lay out a pass, as a share of the device's time for one row."""
    row_share: float
    """What each further row adds to the device's time."""

    def pass_seconds(self, rows: int) -> float:
        return (1 + self.row_share * (rows - 1)) / self.tokens_per_second


class _Clock:
    """The host lays a pass out and queues it. It waits for the device only to read tokens."""

    def __init__(self, machine: Machine, tokens: Sequence[int], patch: pytest.MonkeyPatch) -> None:
        self.now = self._device_free_at = 0.0
        forward, create, draft = Runner.forward, Drawn.__init__, Speculator.draft
        ready_at: dict[int, float] = {}

        def timed_forward(runner, spans):
            self.now += machine.host_share / machine.tokens_per_second
            start = max(self.now, self._device_free_at)
            self._device_free_at = start + machine.pass_seconds(sum(map(len, spans)))
            return forward(runner, spans)

        def timed_create(drawn, *fields):
            ready_at[id(drawn)] = self._device_free_at
            create(drawn, *fields)

        def timed_read(drawn):
            self.now = max(self.now, ready_at[id(drawn)])
            return [Token(tokens[min(row.position, len(tokens) - 1)]) for row in drawn.rows]

        def timed_draft(*arguments):
            self.now += LOOKUP_SECONDS
            return draft(*arguments)

        patch.setattr(Runner, "forward", timed_forward)
        patch.setattr(Drawn, "__init__", timed_create)
        patch.setattr(Drawn, "read", timed_read)
        patch.setattr(Speculator, "draft", timed_draft)
        for module in (executor, sequences):
            patch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: self.now))
        curve = [(rows, machine.pass_seconds(rows)) for rows in (1, 32)]
        patch.setattr(drafting, "measure_curve", lambda *_: curve)


def speedup(folder: Path, machine: Machine, prompt: Sequence[int], reply: Sequence[int]) -> float:
    """How many times as fast the reply is decoded with `--spec-type auto` as with `none`."""
    numbers: dict[int, int] = {}
    tokens = [numbers.setdefault(token, len(numbers)) for token in (*prompt, *reply)]
    seconds = {}
    for kind in ("none", "auto"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DS4_MAC_SETTINGS", "cpu")
            _Clock(machine, tokens, patch)
            driver = Driver(folder, speculation=Speculation(types=(kind,)))
            try:
                ran = driver.run(tokens[: len(prompt)], len(reply), logprobs=None)
            finally:
                driver.close()
        assert ran.ids == tokens[len(prompt) :]
        seconds[kind] = ran.outcome.decode_seconds
    return seconds["none"] / seconds["auto"]


def main() -> None:
    encode = load_tokenizer(find_model(SMOLLM2, False)).encode
    with ds4.load(SMOLLM2, memory_mb=1500) as model:
        options = {"max_tokens": 300, "temperature": 0.8, "seed": 1}
        texts = [
            (asked, model.chat([{"role": "user", "content": asked}], **options).text)
            for asked in _QUESTIONS
        ]
    prose = [(encode(asked), encode(answer)) for asked, answer in texts]
    copy = max(reply for _, reply in prose)
    print("| Tokens a second | Host share | Cost of a row | Prose, worst | Prose, best | Copy |")
    print("| ---: | ---: | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as scratch:
        folder = build_model(Path(scratch), script=None, config=TINY_CONFIG).path
        for settings in product((150, 300), (0.4, 1.2), (0.1, 0.26)):
            machine = Machine(*settings)
            ratios = [speedup(folder, machine, *pair) for pair in prose]
            figures = min(ratios), max(ratios), speedup(folder, machine, copy, copy)
            print("|", " | ".join([*map(str, settings), *(f"{x:.3f}" for x in figures)]), "|")


if __name__ == "__main__":
    main()
