"""How long a coding agent waits through one session, and how much of its prompts is computed."""

import time
from collections.abc import Sequence
from dataclasses import replace

from ds4.bench import prose
from ds4.bench.client.exchange import Prompt, TimedReply
from ds4.bench.figures import show
from ds4.bench.harness.bench import Bench
from ds4.bench.report import Finding, Measure, Row, Section
from ds4.bench.suites.agent_script import STEPS, continued, write_script
from ds4.bench.suites.tables import (
    COMPUTED,
    FIRST_TOKEN,
    GENERATED,
    NO_CACHE_COUNTS,
    PROMPT,
    TOTAL,
    Figure,
    bar_chart,
    caption,
    headline,
    inflation,
    left_out,
    middle,
    table_row,
)

WAIT = TOTAL.model_copy(update={"label": "Wait"})
SHARE = Measure(key="computed_percent", label="Share computed", unit="%", better="lower")
CALLS = Measure(key="calls", label="Calls", unit="count")
WHOLE_SESSION = "session"

_MEASURES = (WAIT, FIRST_TOKEN, PROMPT, COMPUTED, SHARE, GENERATED, CALLS)
_NO_TOOLS = Finding(
    code="no-tools",
    text="The server refuses tools or leaves them out of this model's prompt, so the agent listed"
    " them as text. For the same requests on another server, run it with --tools-as-text.",
)


def run(bench: Bench) -> Section:
    plan = bench.plan
    dropped = not plan.agent_tools_as_text and not bench.takes_tools()
    as_text = plan.agent_tools_as_text or dropped
    played = (replay(bench, number, tools_as_text=as_text) for number in range(plan.repeats))
    sessions = [session for session in played if session]
    replays = bench.reply_log.replays
    steps = [
        totals(step, [[session[index]] for session in sessions], replays=replays)
        for index, step in enumerate(STEPS)
    ]
    whole = totals(WHOLE_SESSION, sessions, replays=replays)
    departures = _departures(sessions, as_text, plan.agent_reply_tokens)
    waits = caption(_waits(whole), left_out(steps, WAIT, FIRST_TOKEN), departures)
    first = whole.sound(FIRST_TOKEN.key)
    detail = f"{len(STEPS)} requests" + (f"; {show(first, 's')} for first tokens" if first else "")
    prompts = show(whole.values[PROMPT.key], "count")
    return Section(
        suite="agent",
        title="Coding agent",
        about="One session of a coding agent: a long system prompt with tools, two numbered reads,"
        " two edits, a new user turn and a regenerate.",
        method="The agent's and the user's messages are scripted, and the server's own replies go"
        " back as history. Wait runs from sending to the end of the response. Pauses are not"
        f" counted, nor is work that a server does in them: {plan.tool_seconds:g} s for a tool,"
        f" {plan.reading_seconds:g} s before the new turn and {plan.pause_seconds:g} s before the"
        " regenerate.",
        row_title="Request",
        measures=list(_MEASURES),
        rows=[*steps, whole],
        charts=[
            bar_chart("Wait", waits, steps, WAIT, FIRST_TOKEN),
            bar_chart("Prompt tokens", caption(_work(whole)), steps, PROMPT, COMPUTED),
        ],
        headlines=headline(WAIT, whole, detail, "Agent's wait")
        + headline(SHARE, whole, f"of its {prompts} prompt tokens", "Agent's prefill"),
        findings=[_NO_TOOLS] if dropped else [],
    )


def replay(bench: Bench, number: int, *, tools_as_text: bool) -> list[TimedReply] | None:
    """Plays one session. Returns a reply for each of `STEPS`, or None if any did not count."""
    plan = bench.plan
    tag = prose.passage(0, bench.seed())
    script = write_script(plan, number, tag, tools_as_text=tools_as_text)
    history = script.opening
    prompt = Prompt(
        history, plan.agent_reply_tokens, think=True, ignore_eos=False, tools=script.tools
    )
    bench.announce(f"agent: {STEPS[0]}")
    replies = bench.fresh(prompt, any_drafts=True)
    if not replies:
        return None
    for step, turn in zip(STEPS[1:], (*script.turns, None), strict=True):
        bench.announce(f"agent: {step}")
        if turn is None:
            time.sleep(plan.pause_seconds)
        else:
            history += tuple(continued(replies[-1], turn, with_reasoning=bench.client.extensions))
            time.sleep(plan.tool_seconds if turn.speaker == "tool" else plan.reading_seconds)
        if not (reply := bench.send(replace(prompt, content=history), "warmed")):
            return None
        replies.append(reply)
    return replies


def totals(label: str, sessions: Sequence[Sequence[TimedReply]], *, replays: bool = False) -> Row:
    """The medians of each session's sums. `replays`: the server drafts from earlier replies."""
    sums = [_sums(replies, replays) for replies in sessions]
    return table_row(label, {m.key: middle(each[m.key] for each in sums) for m in _MEASURES})


def _sums(replies: Sequence[TimedReply], replays: bool) -> dict[str, Figure]:
    def total(measure: Measure) -> float | None:
        values = [getattr(reply, measure.key) for reply in replies]
        return None if None in values else sum(values)

    prompt, computed = total(PROMPT), total(COMPUTED)
    pooled = replays or any(reply.pooled_tokens for reply in replies)
    held = any(reply.opens_with_whole_call for reply in replies)
    # Drafting an edit from the file that was read is a real gain, so only loops are marked.
    inflated = "history" if pooled else inflation(replies, drafts_count=True)
    return {
        WAIT.key: Figure(total(WAIT), inflated),
        FIRST_TOKEN.key: Figure(total(FIRST_TOKEN), "whole-call" if held else None),
        PROMPT.key: Figure(prompt),
        COMPUTED.key: Figure(computed),
        SHARE.key: Figure(100 * computed / prompt if prompt and computed is not None else None),
        GENERATED.key: Figure(total(GENERATED)),
        CALLS.key: Figure(sum(len(reply.calls) for reply in replies)),
    }


def _waits(whole: Row) -> str:
    wait, first = whole.sound(WAIT.key), whole.sound(FIRST_TOKEN.key)
    parts = [f"{show(wait, 's')} in all"] if wait else []
    parts += [f"{show(first, 's')} for first tokens"] if first else []
    return f"The agent waits {', and '.join(parts)}." if parts else ""


def _work(whole: Row) -> str:
    prompt, computed, share = (whole.values[m.key] for m in (PROMPT, COMPUTED, SHARE))
    if share is None:
        return NO_CACHE_COUNTS if prompt else ""
    return (
        f"Of {show(prompt, 'count')} prompt tokens, the server computes {show(computed, 'count')}"
        f" while the agent waits: {show(share, '%')}."
    )


def _departures(sessions: list[list[TimedReply]], as_text: bool, limit: int) -> str:
    """Sentences on how the sessions differed from a loop of real tool calls."""
    replies = [reply for session in sessions for reply in session]
    text = " The tools were listed as text." if as_text and replies else ""
    if replies and not any(reply.calls for reply in replies):
        text += " No reply had a tool call, so the results went as the user's messages."
    if cut := sum(reply.finish_reason == "length" for reply in replies):
        text += f" {cut} of {len(replies)} replies were cut at {limit} tokens."
    return text.strip()
