"""The unit of the self-check: one kernel, compiled for one shape."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx

from ds4.kernels.ops import Ops

Run = Callable[[Ops], Sequence[mx.array]]
"""Calls some ops on scratch data that it holds."""

LAYERS = 8
"""Calls in a timed run, so that the cost of waiting for the GPU does not hide the kernel's."""


@dataclass(frozen=True, slots=True)
class Case(ABC):
    dtype: mx.Dtype

    @property
    @abstractmethod
    def kernel(self) -> str: ...

    @property
    @abstractmethod
    def shape(self) -> str:
        """Tells this case from every other of its kernel. Verdicts are stored under it."""

    @property
    def name(self) -> str:
        return f"{self.kernel} ({self.shape})"

    @property
    def tolerance(self) -> float:
        """A share of an output row's largest magnitude. Rounding to bfloat16 costs up to 0.004."""
        return 0.01

    @abstractmethod
    def trials(self) -> Iterator[Run]:
        """Awkward inputs to compare on. Their values do not depend on `dtype`."""

    @abstractmethod
    def workloads(self) -> Iterator[Run]:
        """Typical inputs to time. The kernel must win on each."""

    def family(self) -> Sequence["Case"]:
        """The cases that a model needs if it needs this one."""
        return [self]


def scratch(seed: int, shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """Random values from -2 to 2 that every float type holds exactly."""
    return (mx.random.randint(-128, 128, shape, key=mx.random.key(seed)) / 64).astype(dtype)


def type_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]
