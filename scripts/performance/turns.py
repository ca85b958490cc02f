"""The parts that measure thinking checkpoints.

Neither times a context's prefill, so repeats share the context, and end in a unique question.
"""

import time
from collections.abc import Iterator
from functools import partial

from ds4.bench import prose
from ds4.bench.client.exchange import Prompt, user
from ds4.bench.errors import BenchError
from ds4.bench.suites.next_turn import follow_up
from scripts.performance import models
from scripts.performance.peer import Peer, known
from scripts.performance.results import Result, interleaved
from scripts.performance.setup import Setup, Sizes


def cliff(setup: Setup) -> Iterator[Result]:
    sizes = setup.sizes
    with setup.ds4(setup.chosen_model or models.smollm2_thinking(setup.work)) as ours:
        ours.check_answer()
        for context in sizes.contexts:
            trials = (partial(rate, ours, context, sizes) for rate in (_chat, _completion))
            chat, plain = interleaved(sizes.close_repeats, *trials)
            label = f"Thinking chat against /v1/completions, by wall clock, context {context:,}"
            yield Result(label, "tok/s", chat, plain, at_least=0.95)


def next_turn(setup: Setup) -> Iterator[Result]:
    sizes = setup.sizes
    model = models.scripted_thinker(setup.work, sizes.answer)
    with setup.ds4(model, "off") as ours, setup.mlx_lm(model) as theirs:
        for context in sizes.contexts:
            trials = (partial(_second_turn, peer, context, sizes) for peer in (ours, theirs))
            sooner, later = interleaved(sizes.turn_repeats, *trials)
            label = (
                f"Turn two's first token after a {sizes.answer}-token answer, `--kernels off`"
                f" against mlx_lm.server, generated model, context {context:,}"
            )
            yield Result(label, "s", sooner, later, at_least=5)


def _question(peer: Peer, context: int) -> str:
    ending = f"\n\n{prose.passage(0)} {prose.story_request()}"
    return peer.text(context - len(peer.tokenizer.encode(ending).ids), seed=0) + ending


def _chat(peer: Peer, context: int, sizes: Sizes) -> float:
    message = user(_question(peer, context))
    [reply] = peer.send(Prompt(message, sizes.reply, True, thinking_budget=sizes.reply // 2))
    if not reply.thought:
        raise BenchError("the chat showed no reasoning: this part needs a model that thinks")
    return known(reply.wall_rate)


def _completion(peer: Peer, context: int, sizes: Sizes) -> float:
    [reply] = peer.send(Prompt(_question(peer, context) + "\n\nOnce", sizes.reply))
    return known(reply.wall_rate)


def _second_turn(peer: Peer, context: int, sizes: Sizes) -> float:
    prompt = Prompt(user(_question(peer, context)), 2 * sizes.answer, True, ignore_eos=False)
    [first] = peer.send(prompt)
    if not first.thought or len(first.answer.split()) != sizes.answer:
        raise BenchError(f"{peer.name} did not think and then give the model's whole answer")
    time.sleep(sizes.pause_seconds)
    [second] = peer.send(follow_up(prompt, first))
    return second.first_token_seconds
