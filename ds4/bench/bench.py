"""What a suite works with: it sizes unique prompts, sends them, and keeps the ledger."""

from collections.abc import Callable
from typing import Literal

from ds4.bench import prose
from ds4.bench.client import Client
from ds4.bench.exchange import Failure, Prompt, Reply, user
from ds4.bench.ledger import Ledger
from ds4.bench.plan import Plan

_CALIBRATION_CHARACTERS = 400


class Bench:
    def __init__(
        self, client: Client, plan: Plan, ledger: Ledger, announce: Callable[[str], None]
    ) -> None:
        self.client = client
        self.plan = plan
        self.ledger = ledger
        self.announce = announce
        """Tells the user what is being measured now."""
        self._heads: dict[bool, int] = {}
        self._characters_per_token = 4.0

    def calibrate(self) -> None:
        """Learns the server's tokenizer from its usage, so that prompts come near their size."""
        head = self._head(think=False)
        text = prose.passage(_CALIBRATION_CHARACTERS)
        reply = self.send(Prompt(user(text), 1), "check")
        if reply and reply.prompt_tokens > head:
            self._characters_per_token = len(text) / (reply.prompt_tokens - head + 1)

    def chat(
        self, tokens: int, max_tokens: int, *, think: bool = False, question: str | None = None
    ) -> Prompt:
        """A unique chat of about `tokens` tokens, template included."""
        text = self._text(tokens - self._head(think), question or prose.story_request())
        return Prompt(user(text), max_tokens, think)

    def completion(self, tokens: int, max_tokens: int) -> Prompt:
        return Prompt(self._text(tokens, prose.story_request() + "\n\nOnce"), max_tokens)

    def fresh(self, *prompts: Prompt) -> list[Reply]:
        """Sends unique prompts at the same moment. Returns only replies fit to give a figure."""
        heads = [self._head(prompt.think) if prompt.is_chat else 0 for prompt in prompts]
        replies = []
        for head, outcome in zip(heads, self.client.send(prompts), strict=True):
            if isinstance(outcome, Failure):
                self.ledger.add_failure(outcome)
            elif problem := self.ledger.staleness(outcome, head):
                self.ledger.add(outcome, "stale", problem)
            else:
                self.ledger.add(outcome, "fresh")
                replies.append(outcome)
        return replies

    def send(self, prompt: Prompt, standing: Literal["warmed", "check"]) -> Reply | None:
        """For a request that the server's caches are allowed to help."""
        [outcome] = self.client.send([prompt])
        if isinstance(outcome, Failure):
            self.ledger.add_failure(outcome)
            return None
        self.ledger.add(outcome, standing)
        return outcome

    def _head(self, think: bool) -> int:
        """The size of the smallest chat: no fixed head of the template can be longer."""
        if think not in self._heads and (reply := self.send(Prompt(user("?"), 1, think), "check")):
            self._heads[think] = reply.prompt_tokens
        return self._heads.get(think, 0)

    def _text(self, tokens: int, ending: str) -> str:
        characters = round(tokens * self._characters_per_token) - len(ending)
        return f"{prose.passage(characters)}\n\n{ending}"
