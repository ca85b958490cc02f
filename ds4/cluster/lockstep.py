"""Makes all ranks run the same collectives in the same order, although MLX is lazy.

Left alone, a rank would run only those that its own results need, in an order that depends on
its own graph. The others would then wait for ever, or add up the wrong tensors.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx

from ds4.cluster.link import Link
from ds4.errors import EngineError

_SENDING = ("all_sum", "all_max", "all_min", "sum_scatter", "all_gather", "send")
_RECEIVING = ("recv", "recv_like")

Result = TypeVar("Result")


class Lockstep:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._building = False

    def run(self, build: Callable[[], Result], logits: bool = True) -> Result:
        """Lay out a pass, and start it if every rank could. If this raises, none of it has run."""
        if self._building:
            return build()
        chain = _Chain()
        self._building = True
        try:
            with chain.recording(), self._link.together(EngineError):
                result = build()
        finally:
            self._building = False
        try:
            chain.start(logits)
        except Exception as error:
            raise self._link.fail(f"a step failed midway ({error})") from error
        return result


class _Chain:
    """A pass's collectives, each made to wait for the one before it."""

    def __init__(self) -> None:
        self._received: list[mx.array] = []
        self._last: list[mx.array] = []
        self._last_for_state: list[mx.array] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        # mlx-lm's models call these functions directly, so they are replaced for the pass.
        functions = vars(mx.distributed)
        stock = {name: functions[name] for name in (*_SENDING, *_RECEIVING)}
        functions.update({name: partial(self._send, name, stock[name]) for name in _SENDING})
        functions.update({name: partial(self._receive, stock[name]) for name in _RECEIVING})
        try:
            yield
        finally:
            functions.update(stock)

    def start(self, logits: bool) -> None:
        # The CPU waits for earlier stages, which may take longer than Metal lets a GPU wait.
        for array in self._received:
            mx.eval(array)
        mx.async_eval(self._last if logits else self._last_for_state)

    def _send(
        self, name: str, stock: Callable[..., mx.array], x: mx.array, *args: Any, **kwargs: Any
    ) -> mx.array:
        output = stock(mx.depends(x, self._last) if self._last else x, *args, **kwargs)
        self._last = [output]
        # Only the logits need the gathers at a pass's end, so a pass without any skips them.
        if name != "all_gather":
            self._last_for_state = self._last
        return output

    def _receive(self, stock: Callable[..., mx.array], *args: Any, **kwargs: Any) -> mx.array:
        if self._last:
            raise NotImplementedError("a stage that receives after it has sent")
        self._received.append(stock(*args, **kwargs))
        return self._received[-1]
