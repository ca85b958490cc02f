"""What is checked before any figure is believed."""

import re
from dataclasses import replace

from ds4.bench.client.client import Client
from ds4.bench.client.exchange import Failure, Prompt, TimedReply, user
from ds4.bench.errors import BenchError
from ds4.bench.figures import printable, show
from ds4.bench.harness.bench import Bench
from ds4.bench.report import Finding

_CANARY = Prompt(user("What is the capital of France?"), 48, ignore_eos=False)
_CANARY_ANSWER = "paris"
_STOP_MARKER = re.compile(r"<[|｜][\w▁]+[|｜]>|<\w+\|>|</s>|<eos>|<end_of_turn>")
_JUNK = re.compile(r"[\ufffd\x00-\x08\x0e-\x1f]|(\S.{0,7}?)\1{11}")

_REPLAY_SPEEDUP = 1.5
_REPLAY_TRIALS = 3


def greet(client: Client, listed_models: list[str]) -> TimedReply | None:
    """Finds the form of request that the server takes, which also gets it to load its model.

    No model is named unless the server insists: mlx_lm.server lists every model on the disk,
    and would swap its own for the one named.
    """
    names = [client.model] if client.model else [None, *listed_models[:1]]
    refusal = ""
    for client.extensions in (True, False):
        for client.model in names:
            [outcome] = client.send([Prompt(user("Hello"), 2)])
            if not isinstance(outcome, Failure):
                return outcome
            if outcome.kind == "unparsed":
                return None
            refusal = printable(outcome.message)
            if outcome.kind != "refused":
                raise BenchError(f"{client.endpoint} does not answer: {refusal}")
    hint = " Pass its key with --api-key." if refusal.startswith("HTTP 401") else ""
    raise BenchError(f"{client.endpoint} refuses a plain chat request: {refusal}{hint}")


def canary(bench: Bench) -> list[Finding]:
    """Asks a question with a known answer, because a broken engine can be very fast."""
    bench.announce("known-answer check")
    reply = bench.send(_CANARY, "check")
    if reply and reply.thought and reply.finish_reason == "length":
        reply = bench.send(replace(_CANARY, max_tokens=bench.plan.thinking_tokens), "check")
    if reply is None:
        text = "The known-answer check got no reply, so the server's text is unchecked."
        return [Finding(code="unchecked", text=text, taints=True)]
    said = reply.reasoning + reply.answer
    quote = f"Asked for the capital of France, it said: “{printable(said, 160)}”"
    found = []
    if marker := _STOP_MARKER.search(said):
        text = f"The server shows the stop marker {marker[0]} as text. {quote}"
        found.append(Finding(code="stop-marker", text=text, taints=True))
    if _CANARY_ANSWER not in said.lower() or _JUNK.search(said):
        text = f"The server's text is wrong or garbled. {quote}"
        found.append(Finding(code="garbled", text=text, taints=True))
    return found


def replay(bench: Bench) -> list[Finding]:
    """Catches a server that drafts from its earlier responses.

    A repeated request must decode faster in every trial, which neither noise nor a prompt cache
    would cause.
    """
    bench.announce("replay check")
    for _ in range(_REPLAY_TRIALS):
        prompt = bench.chat(bench.plan.short_prompt, bench.plan.reply_tokens)
        replies = [bench.send(prompt, "check"), bench.send(prompt, "warmed")]
        first, again = (reply.decode_rate if reply else None for reply in replies)
        if not first or not again or again < _REPLAY_SPEEDUP * first:
            return []
    bench.reply_log.replays = True
    text = (
        f"The server replays history: it decoded a reply at {show(first, 'tok/s')} the first"
        f" time and at {show(again, 'tok/s')} when asked again. Only first replies give headline"
        " figures, and those that repeat earlier text are left out."
    )
    return [Finding(code="replay", text=text)]


def limitations(client: Client) -> list[Finding]:
    found = []
    if not client.extensions:
        text = (
            "The server refuses fields beyond OpenAI's, so thinking could not be switched and"
            " replies may be shorter than planned."
        )
        found.append(Finding(code="no-extensions", text=text))
    if client.recounted:
        text = (
            "The server's streams carry no usage. Each request was sent again, unstreamed and"
            " untimed, for its token counts. Cached tokens are unknown."
        )
        found.append(Finding(code="no-usage", text=text))
    return found
