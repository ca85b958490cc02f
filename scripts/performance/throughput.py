"""The parts that measure rates and memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ds4.bench import prose
from ds4.bench.client.exchange import Prompt, TimedReply, user
from ds4.bench.client.process import peak_memory
from ds4.bench.errors import BenchError
from ds4.bench.suites.concurrency import total_rate
from ds4.mac_settings import has_metal
from scripts.performance.peer import Peer, known
from scripts.performance.results import Result, interleaved
from scripts.performance.setup import Setup

STREAMS = 8

# The reply cannot close within its limit, and short strings make the mask change at most tokens.
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 1, "maximum": 120},
        "role": {"enum": ["baker", "captain", "clerk"]},
    },
    "required": ["name", "age", "role"],
    "additionalProperties": False,
}
_PEOPLE = {
    "type": "object",
    "properties": {"people": {"type": "array", "items": _PERSON, "minItems": 50}},
    "required": ["people"],
    "additionalProperties": False,
}


def llama(setup: Setup) -> Iterator[Result]:
    assert setup.llama_python is not None
    sizes = setup.sizes
    with setup.ds4(setup.model) as ours, setup.llama_cpp(setup.llama_python) as theirs:
        replies = _race([ours, theirs], sizes.repeats, sizes.prompt, sizes.reply)
    yield from _rates("against llama.cpp", sizes.prompt, replies[0], replies[1], at_least=0.6)


def mlx_lm(setup: Setup) -> Iterator[Result]:
    sizes, model = setup.sizes, setup.model
    with setup.ds4(model) as on, setup.ds4(model, "off") as off, setup.mlx_lm(model) as theirs:
        with_kernels, stock, peer = _race(
            [on, off, theirs], sizes.repeats, sizes.stock_prompt, sizes.stock_reply
        )
    yield from _rates("against mlx_lm.server", sizes.stock_prompt, with_kernels, peer)
    label = "`--kernels off` against mlx_lm.server"
    yield from _rates(label, sizes.stock_prompt, stock, peer, at_least=1)


def streams(setup: Setup) -> Iterator[Result]:
    sizes = setup.sizes

    def rate(peer: Peer, callers: int) -> float:
        return total_rate(peer.complete(callers, sizes.short_prompt, sizes.reply))

    with setup.ds4(setup.model) as ours:
        ours.check_answer()
        together = partial(rate, ours, STREAMS)
        many, one = interleaved(sizes.repeats, together, partial(rate, ours, 1))
        yield Result(f"Total of {STREAMS} streams against one stream", "tok/s", many, one, 2)
        # Stock MLX on a CPU would need minutes for each wave.
        if has_metal():
            with setup.mlx_lm(setup.model) as theirs:
                theirs.check_answer()
                many, peer = interleaved(sizes.repeats, together, partial(rate, theirs, STREAMS))
            yield Result(f"Total of {STREAMS} streams against mlx_lm.server", "tok/s", many, peer)


def memory(setup: Setup) -> Iterator[Result]:
    """Runs once on a new server of each kind, because a process's peak never falls again."""
    sizes, peaks = setup.sizes, []
    for start in (setup.ds4, setup.mlx_lm):
        with start(setup.model) as peer:
            peer.send(Prompt(peer.text(sizes.memory_prompt, seed=0), sizes.stock_reply))
            if (peak := peak_memory(peer.pid)) is None:
                raise BenchError(f"the peak memory of {peer.name} cannot be read")
        peaks.append([peak])
    label = f"Peak memory after a {sizes.memory_prompt}-token prompt, against mlx_lm.server"
    yield Result(label, "bytes", peaks[0], peaks[1], at_most=1)


def schema(setup: Setup) -> Iterator[Result]:
    shape = {"type": "json_schema", "json_schema": {"name": "people", "schema": _PEOPLE}}

    def rate(constrained: bool) -> float:
        text = f"{prose.passage(0)} List fifty people as JSON, with name, age and role."
        prompt = Prompt(user(text), setup.sizes.reply)
        if constrained:
            prompt = replace(prompt, ignore_eos=False, fields={"response_format": shape})
        [reply] = ours.send(prompt)
        if constrained and not "".join(reply.answer.split()).startswith('{"people"'):
            raise BenchError(f"the schema was not applied: the reply is {reply.answer[:40]!r}")
        return known(reply.decode_rate)

    with setup.ds4(setup.model) as ours:
        ours.check_answer()
        trials = partial(rate, True), partial(rate, False)
        masked, free = interleaved(setup.sizes.close_repeats, *trials)
    yield Result("Decode with a JSON schema against decode without", "tok/s", masked, free, 0.9)


def _race(peers: list[Peer], repeats: int, prompt: int, reply: int) -> list[list[TimedReply]]:
    for peer in peers:
        peer.check_answer()
    waves = interleaved(repeats, *(partial(peer.complete, 1, prompt, reply) for peer in peers))
    return [[only for [only] in own] for own in waves]


def _rates(
    label: str,
    prompt: int,
    ours: list[TimedReply],
    theirs: list[TimedReply],
    at_least: float | None = None,
) -> Iterator[Result]:
    prefill = [[reply.prefill_rate for reply in side] for side in (ours, theirs)]
    decode = [[known(reply.decode_rate) for reply in side] for side in (ours, theirs)]
    yield Result(f"Prefill of {prompt} tokens, {label}", "tok/s", prefill[0], prefill[1], at_least)
    yield Result(f"Decode, {label}", "tok/s", decode[0], decode[1], at_least)
