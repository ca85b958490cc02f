"""What logit bias and the presence and frequency penalties add to a reply's logits."""

from array import array
from collections.abc import Sequence

from ds4.engine.request import Sampling


class LogitShifts:
    """A table with one entry for each distinct token. Each token of the reply is read only once."""

    def __init__(self, sampling: Sampling, prompt_length: int) -> None:
        self._presence = sampling.presence_penalty or 0.0
        self._frequency = sampling.frequency_penalty or 0.0
        self._bias = sampling.logit_bias
        self._read = prompt_length
        self._counts: dict[int, int] = {}
        self._slots = {token: slot for slot, token in enumerate(self._bias)}
        self._ids = array("i", self._bias)
        self._shifts = array("f", self._bias.values())

    def after(
        self, tokens: Sequence[int], drafted: Sequence[int] = ()
    ) -> tuple["array[int]", "array[float]"]:
        """Token ids and their shifts, for the draw that follows `tokens` and then `drafted`.

        `tokens` is the prompt and the reply so far, and may only grow between calls. `drafted`
        is not remembered. An id may be listed twice, and its shifts then add up.
        """
        if not (self._presence or self._frequency):
            return self._ids, self._shifts
        for token in tokens[self._read :]:
            self._count(token)
        self._read = len(tokens)
        if not drafted:
            return self._ids, self._shifts
        new = list(set(drafted).difference(self._counts))
        shifts = [-self._frequency] * len(drafted) + [-self._presence] * len(new)
        return self._ids + array("i", [*drafted, *new]), self._shifts + array("f", shifts)

    def _count(self, token: int) -> None:
        count = self._counts[token] = self._counts.get(token, 0) + 1
        if token not in self._slots:
            self._slots[token] = len(self._ids)
            self._ids.append(token)
            self._shifts.append(0.0)
        penalty = self._presence + self._frequency * count
        self._shifts[self._slots[token]] = self._bias.get(token, 0.0) - penalty
