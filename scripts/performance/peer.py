"""A running server, asked through ds4-bench's client with prompts of an exact length."""

from dataclasses import dataclass

from tokenizers import Tokenizer

from ds4.bench import prose
from ds4.bench.client.client import Client
from ds4.bench.client.exchange import Failure, Prompt, TimedReply
from ds4.bench.errors import BenchError
from ds4.bench.figures import printable
from ds4.bench.harness.reply_log import CHANCE_TOKENS

_ATTEMPTS = 4


@dataclass(frozen=True)
class Peer:
    name: str
    client: Client
    pid: int
    tokenizer: Tokenizer

    def text(self, tokens: int, seed: int | None = None) -> str:
        """Unique text of that many tokens. With a seed, a shorter text starts a longer one."""
        ids = self.tokenizer.encode(prose.passage(8 * tokens, seed), add_special_tokens=False).ids
        return str(self.tokenizer.decode(ids[:tokens]))

    def send(self, *prompts: Prompt) -> list[TimedReply]:
        """Raises at any failure, since a median of the other replies would flatter the server."""
        replies = []
        for outcome in self.client.send(prompts):
            if isinstance(outcome, Failure):
                raise BenchError(f"{self.name}: {printable(outcome.message)}")
            replies.append(outcome)
        return replies

    def complete(self, callers: int, prompt_tokens: int, max_tokens: int) -> list[TimedReply]:
        """Sends unique completions together. Tries again if the server ends them early."""
        for _ in range(_ATTEMPTS):
            wave = self.send(
                *(Prompt(self.text(prompt_tokens), max_tokens) for _ in range(callers))
            )
            if any((reply.cached_tokens or 0) > CHANCE_TOKENS for reply in wave):
                raise BenchError(f"{self.name} had a unique prompt in its cache")
            if 2 * sum(reply.completion_tokens for reply in wave) >= callers * max_tokens:
                return wave
        raise BenchError(f"{self.name} ended {_ATTEMPTS} tries too early to be timed")

    def check_answer(self) -> None:
        """Warms the server up with a known question. It is short, as stock MLX is slow on a CPU."""
        [reply] = self.send(Prompt("Italy: Rome\nSpain: Madrid\nFrance:", 4, ignore_eos=False))
        if "Paris" not in reply.answer:
            raise BenchError(f"{self.name} says the capital of France is {reply.answer!r}")


def known(rate: float | None) -> float:
    if rate is None:
        raise BenchError("a reply came in too few pieces to be timed")
    return rate
