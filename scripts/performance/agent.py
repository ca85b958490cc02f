"""The part that runs ds4-bench's agent suite on ds4, mlx_lm.server and llama-server."""

import contextlib
import itertools
import json
import re
from functools import partial
from pathlib import Path

from ds4.bench.client.exchange import TimedReply
from ds4.bench.errors import BenchError
from ds4.bench.figures import footnotes, show, sign
from ds4.bench.harness.bench import Bench
from ds4.bench.harness.reply_log import ReplyLog
from ds4.bench.render.markdown import table
from ds4.bench.report import Measure, Row
from ds4.bench.suites.agent import SHARE, WAIT, replay, totals
from ds4.bench.suites.agent_script import STEPS
from ds4.bench.suites.tables import COMPUTED, FIRST_TOKEN, GENERATED, PROMPT
from scripts.performance import models
from scripts.performance.peer import Peer
from scripts.performance.results import interleaved
from scripts.performance.setup import Setup

Session = list[TimedReply]

_NEW_TURN = STEPS.index("new turn")
_HEADINGS = (
    "Server",
    "Total wait",
    "Range",
    "For first tokens",
    "Prompt tokens computed",
    "Share",
    "New turn: first token",
    "New turn: computed",
)


def agent(setup: Setup) -> str:
    """Returns a table of its own, with a row for each server."""
    model = models.scripted_agent(setup.work)
    servers = {
        "ds4": setup.ds4(model),
        "ds4, `--kernels off`": setup.ds4(model, "off"),
        "mlx_lm.server": setup.mlx_lm(model),
    }
    has_llama = setup.llama_binary and setup.llama_python
    if has_llama:
        servers["llama-server"] = setup.llama_server(model)
    with contextlib.ExitStack() as stack:
        peers = [stack.enter_context(server) for server in servers.values()]
        trials = [partial(_play, peer, _bench(setup, peer), itertools.count()) for peer in peers]
        played = dict(zip(servers, interleaved(setup.sizes.turn_repeats, *trials), strict=True))
    check_same_work(played)

    whole = {name: totals(name, sessions) for name, sessions in played.items()}
    prompt, generated = (show(whole["ds4"].values[m.key], "count") for m in (PROMPT, GENERATED))
    blocks = [
        table(_HEADINGS, (_cells(whole[name], sessions) for name, sessions in played.items())),
        *footnotes({mark for row in whole.values() for mark in row.marks.values()}),
        f"Medians of {setup.sizes.turn_repeats} interleaved sessions of {len(STEPS)} requests, with"
        f" {prompt} prompt tokens and {generated} generated. Every server wrote the same replies"
        " and counted the same prompt tokens.",
        _llama_build(played["llama-server"][0][0], setup.work / "llama-server.log")
        if has_llama
        else "llama-server was not run: it needs `--llama-server` and `--llama-python`.",
    ]
    return "\n\n".join(blocks)


def check_same_work(played: dict[str, list[Session]]) -> None:
    """Raises unless every server wrote the same replies, and so got the same requests."""

    def work(reply: TimedReply) -> dict[str, object]:
        return {
            "prompt tokens": reply.prompt_tokens,
            "reasoning": reply.reasoning.strip(),
            "answer": reply.answer.strip(),
            "calls": [(call.name, json.loads(call.arguments)) for call in reply.calls],
        }

    (first, expected), *others = played.items()
    for name, sessions in others:
        pairs = zip(itertools.chain(*expected), itertools.chain(*sessions), strict=True)
        for step, (ours, theirs) in zip(itertools.cycle(STEPS), pairs):
            for what, value in work(ours).items():
                if (other := work(theirs)[what]) != value:
                    raise BenchError(
                        f"{name} differs from {first} in its {what} at {step!r}:"
                        f" {other!r:.80} against {value!r:.80}"
                    )


def _llama_build(reply: TimedReply, log: Path) -> str:
    """Its times depend on the instructions that it was built for, and conda-forge's has no AVX."""
    _, _, features = log.read_text(errors="replace").partition("CPU : ")
    names = re.findall(r"(\w+) = 1", features.partition("\n")[0])
    return f"llama-server is {reply.fingerprint}, built with {', '.join(names) or 'unknown flags'}."


def _bench(setup: Setup, peer: Peer) -> Bench:
    bench = Bench(peer.client, setup.sizes.agent, ReplyLog(setup.work), lambda _: None)
    # Each server is new, so none has seen what this seed gives.
    bench.chance.seed(0)
    if not bench.takes_tools():
        raise BenchError(f"{peer.name} takes no tools for this model")
    return bench


def _play(peer: Peer, bench: Bench, numbers: "itertools.count[int]") -> Session:
    session = replay(bench, next(numbers), tools_as_text=False)
    if session is None:
        raise BenchError(f"{peer.name}: {bench.reply_log.requests[-1].problem}")
    print(f"{peer.name} computed {[reply.computed_tokens for reply in session]}")
    return session


def _cells(whole: Row, sessions: list[Session]) -> list[str]:
    def cell(row: Row, measure: Measure) -> str:
        if (value := row.values[measure.key]) is None:
            return "not reported"
        text = show(value, measure.unit).removesuffix(" tokens")
        return text + sign(row.marks.get(measure.key))

    waits = [sum(reply.total_seconds for reply in session) for session in sessions]
    turn = totals("", [[session[_NEW_TURN]] for session in sessions])
    return [
        whole.label,
        cell(whole, WAIT),
        f"{show(min(waits), 's')} to {show(max(waits), 's')}" if waits[1:] else "one run",
        *(cell(whole, measure) for measure in (FIRST_TOKEN, COMPUTED, SHARE)),
        *(cell(turn, measure) for measure in (FIRST_TOKEN, COMPUTED)),
    ]
