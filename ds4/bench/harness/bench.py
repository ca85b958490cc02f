"""What a suite works with: it sizes unique prompts, sends them, and logs the replies."""

import random
from collections.abc import Callable
from typing import Literal

from ds4.bench import prose
from ds4.bench.client.client import Client
from ds4.bench.client.exchange import Failure, Prompt, TimedReply, user
from ds4.bench.harness.plan import Plan
from ds4.bench.harness.reply_log import ReplyLog

_CALIBRATION_CHARACTERS = 400
_SMALLEST_TOOL = {
    "type": "function",
    "function": {
        "name": "read",
        "description": "?",
        "parameters": {"type": "object", "properties": {}},
    },
}


class Bench:
    def __init__(
        self, client: Client, plan: Plan, reply_log: ReplyLog, announce: Callable[[str], None]
    ) -> None:
        self.client = client
        self.plan = plan
        self.reply_log = reply_log
        self.announce = announce
        """Tells the user what is being measured now."""
        self.chance = random.Random()
        """The source of every prompt. Seeded alike, two benches send the same prompts."""
        self._heads: dict[bool, int] = {}
        self._tool_head = 0
        self._characters_per_token = 4.0

    def seed(self) -> int:
        return self.chance.getrandbits(64)

    def calibrate(self) -> None:
        """Learns the server's tokenizer from its usage, so that prompts come near their size."""
        head = self._head(think=False)
        text = prose.passage(_CALIBRATION_CHARACTERS, self.seed())
        reply = self.send(Prompt(user(text), 1), "check")
        if reply and reply.prompt_tokens > head:
            self._characters_per_token = len(text) / (reply.prompt_tokens - head + 1)

    def takes_tools(self) -> bool:
        """Whether tools reach the prompt. Some servers refuse them, and some drop them silently."""
        [outcome] = self.client.send([Prompt(user("?"), 1, think=True, tools=(_SMALLEST_TOOL,))])
        if isinstance(outcome, Failure):
            return False
        self.reply_log.add(outcome, "check")
        self._tool_head = outcome.prompt_tokens
        return self._tool_head > self._head(think=True)

    def chat(
        self, tokens: int, max_tokens: int, *, think: bool = False, question: str | None = None
    ) -> Prompt:
        """A unique chat of about `tokens` tokens, template included."""
        text = self._text(tokens - self._head(think), question or prose.story_request(self.seed()))
        return Prompt(user(text), max_tokens, think)

    def completion(self, tokens: int, max_tokens: int) -> Prompt:
        return Prompt(self._text(tokens, prose.story_request(self.seed()) + "\n\nOnce"), max_tokens)

    def fresh(self, *prompts: Prompt, any_drafts: bool = False) -> list[TimedReply]:
        """Sends unique prompts at the same moment. Returns only replies fit to give a figure.

        With `any_drafts`, that includes replies drafted from earlier ones, for the caller to mark.
        A prompt may have tools only after `takes_tools`.
        """
        heads = [
            self._tool_head if prompt.tools else self._head(prompt.think) if prompt.is_chat else 0
            for prompt in prompts
        ]
        replies = []
        for head, outcome in zip(heads, self.client.send(prompts), strict=True):
            if isinstance(outcome, Failure):
                self.reply_log.add_failure(outcome)
            elif problem := self.reply_log.staleness(outcome, head, any_drafts):
                self.reply_log.add(outcome, "stale", problem)
            else:
                self.reply_log.add(outcome, "fresh")
                replies.append(outcome)
        return replies

    def send(self, prompt: Prompt, standing: Literal["warmed", "check"]) -> TimedReply | None:
        """Sends a prompt that the server may have cached. Returns None if it failed."""
        [outcome] = self.client.send([prompt])
        if isinstance(outcome, Failure):
            self.reply_log.add_failure(outcome)
            return None
        self.reply_log.add(outcome, standing)
        return outcome

    def _head(self, think: bool) -> int:
        """The tokens of the smallest chat, which bound the template's fixed opening."""
        if think not in self._heads and (reply := self.send(Prompt(user("?"), 1, think), "check")):
            self._heads[think] = reply.prompt_tokens
        return self._heads.get(think, 0)

    def _text(self, tokens: int, ending: str) -> str:
        characters = round(tokens * self._characters_per_token) - len(ending)
        return f"{prose.passage(characters, self.seed())}\n\n{ending}"
