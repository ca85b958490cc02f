"""Notices that a thought has fallen into a long exact loop."""

LOOP_TOKENS = 1024
LOOP_COPIES = 4
_CONTEXT_TOKENS = 16


class LoopDetector:
    """Does constant work for each token.

    It follows one candidate period at a time. When a token breaks that period, the next candidate
    is the distance to the last place where the latest few tokens also stood.
    """

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._last_seen: dict[int, int] = {}
        self._period = 0
        self._repeated_tokens = 0

    @property
    def looping(self) -> bool:
        """The last `LOOP_TOKENS` tokens or more are `LOOP_COPIES` or more copies of one passage."""
        length = self._period + self._repeated_tokens
        return self._period > 0 and length >= max(LOOP_TOKENS, LOOP_COPIES * self._period)

    def push(self, token: int) -> None:
        tokens = self._tokens
        tokens.append(token)
        context, position = hash(tuple(tokens[-_CONTEXT_TOKENS:])), len(tokens)
        if self._period and token == tokens[-1 - self._period]:
            self._repeated_tokens += 1
        else:
            self._period = position - self._last_seen.get(context, position)
            self._repeated_tokens = min(_CONTEXT_TOKENS, position - self._period)
        self._last_seen[context] = position
