"""Judges the kept kernels together, on the real model's decode step.

Each kernel has won alone on scratch data. Together they can still lose, for example by keeping
the GPU from overlapping ops, or meet inputs that their trials did not.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import islice

import mlx.core as mx

from ds4.kernels.decode_step import DecodeStep
from ds4.kernels.metal.case import Case
from ds4.kernels.metal.check import Clock, describe_failure
from ds4.kernels.verdict import Outcome, Verdict

KERNEL = "decode_step"
"""What the step's verdict has in place of a kernel's name."""

Choose = Callable[[Iterable[Case]], Collection[Case]]
"""Lets only these cases run. Returns a live record of the other cases that the ops then meet."""

_STEPS = 4
_ROUNDS = 5
_TOLERANCE = 0.1
"""A share of the logits' spread. Rounding in 16 bits gives about 0.03 on a trained model."""
_FLOAT32_TOLERANCE = 0.01


@dataclass(frozen=True)
class _Finding:
    outcome: Outcome
    merit: float
    """For a right set, its least speed ratio. For a wrong one, the negative of its error."""
    detail: str = ""
    suspects: frozenset[Case] = frozenset()
    """The kernels that ran in the step that went badly."""


class StepCheck:
    def __init__(
        self, step: DecodeStep, kept: Iterable[Case], choose: Choose, clock: Clock
    ) -> None:
        self._step = step
        self._kept = frozenset(kept)
        self._choose = choose
        self._clock = clock
        names = "\n".join(sorted(case.name for case in self._kept))
        self._shape = f"{step.model}, set {hashlib.sha256(names.encode()).hexdigest()[:8]}"
        self._expected: dict[int, mx.array] = {}
        self._asked: dict[int, frozenset[Case]] = {}
        """For each batch size: the cases that a step gives the ops."""

    def refusal(self, outcome: Outcome, detail: str) -> Verdict:
        """The verdict for a check that could not finish. It drops every kernel."""
        dropped = {case.name: outcome for case in self._kept}
        return Verdict(KERNEL, self._shape, outcome, detail=detail, dropped=dropped)

    def judge(self, known: Verdict | None) -> Verdict:
        """Drops kernels, worst first, until the step is right and nowhere slower than stock.

        A `known` verdict spares the timing, if its set is still right. The ops are left with an
        arbitrary set of kernels.
        """
        try:
            for streams in self._step.streams:
                asked = self._choose(())
                self._expected[streams] = self._run(streams)[0]
                self._asked[streams] = frozenset(asked)
        except Exception as failure:
            return self.refusal("failed", describe_failure(failure))
        in_step = frozenset(case for cases in self._asked.values() for case in cases) & self._kept
        if known and not self._fault(frozenset(c for c in in_step if c.name not in known.dropped)):
            return known

        cases = in_step
        dropped: dict[str, Outcome] = {}
        first = finding = self._examine(cases)
        while finding.outcome != "kept":
            suspects = sorted(finding.suspects, key=lambda case: case.name)
            without = {case: self._examine(cases - {case}) for case in suspects}
            worst = max(without, key=lambda case: without[case].merit)
            dropped[worst.name] = finding.outcome
            cases, finding = cases - {worst}, without[worst]
        final = finding if cases else first
        ratio = final.merit if final.outcome in ("kept", "slower") else None
        return Verdict(KERNEL, self._shape, final.outcome, ratio, first.detail, dropped)

    def _examine(self, cases: frozenset[Case]) -> _Finding:
        if fault := self._fault(cases):
            return fault
        # A step in which none of the kernels runs is the stock step, and timing it is only noise.
        try:
            ratios = {
                n: self._ratio(cases, n) for n in self._step.streams if cases & self._asked[n]
            }
        except Exception as failure:
            return _Finding("failed", -mx.inf, describe_failure(failure), cases)
        streams = min(ratios, key=ratios.__getitem__, default=None)
        if streams is None or ratios[streams] >= 1:
            return _Finding("kept", min(ratios.values(), default=1.0))
        detail = f"with every kernel, {ratios[streams]:.2f}x stock speed in a batch of {streams}"
        return _Finding("slower", ratios[streams], detail, cases & self._asked[streams])

    def _fault(self, cases: frozenset[Case]) -> _Finding | None:
        for streams, expected in self._expected.items():
            if not (used := cases & self._asked[streams]):
                continue
            try:
                self._choose(cases)
                logits, tokens = self._run(streams)
                self._choose(())
                parts = mx.split(logits, _STEPS)
                same = mx.array_equal(tokens, mx.concatenate([*map(self._step.sample, parts)]))
            except Exception as failure:
                return _Finding("failed", -mx.inf, describe_failure(failure), used)
            error = _error(logits, expected)
            exact = all(case.dtype == mx.float32 for case in used)
            if error > (_FLOAT32_TOLERANCE if exact else _TOLERANCE):
                return _Finding("wrong", -error, f"logits off by {error:.2g} of their spread", used)
            if not same:
                return _Finding("wrong", 0.0, "drew other tokens from the same logits", used)
        return None

    def _run(self, streams: int) -> tuple[mx.array, mx.array]:
        """Returns the logits and the tokens of a few steps."""
        logits, tokens = [], []
        for own in islice(self._step.logits(streams), _STEPS):
            logits.append(own)
            tokens.append(self._step.sample(own))
            mx.eval(tokens[-1])
        return mx.concatenate(logits), mx.concatenate(tokens)

    def _ratio(self, cases: frozenset[Case], streams: int) -> float:
        """Best time against best time, in alternating turns on the same caches."""
        steps = self._step.logits(streams)

        def seconds(chosen: Iterable[Case]) -> float:
            self._choose(chosen)
            started = self._clock()
            # As in the engine, Python lays out a step while the GPU runs the one before.
            for logits in islice(steps, _STEPS):
                tokens = self._step.sample(logits)
                mx.async_eval(tokens)
            mx.eval(tokens)
            return self._clock() - started

        stock, own = zip(*((seconds(()), seconds(cases)) for _ in range(_ROUNDS)), strict=True)
        return float(min(stock) / min(own))


def _error(actual: mx.array, expected: mx.array) -> float:
    """A quarter of the rows are excused, since a near tie in an expert router can go either way."""
    expected = expected.astype(mx.float32)
    difference = actual - expected
    # Shifting all of a row's logits alike changes no probability.
    difference -= difference.mean(axis=-1, keepdims=True)
    errors = mx.abs(difference).mean(axis=-1) / expected.std(axis=-1)
    if mx.isnan(errors).any():
        return mx.inf
    return float(mx.sort(errors)[-1 - errors.size // 4])
