"""Markdown to share. It quotes no server's text and no log, either of which may hold a path."""

import re
from collections.abc import Iterable, Iterator, Sequence

from ds4.bench.comparison import Comparison, Pair
from ds4.bench.figures import footnotes, number, printable, show, sign
from ds4.bench.suites.agent import CALLS, SHARE, WAIT, WHOLE_SESSION
from ds4.bench.suites.tables import COMPUTED, DECODE, FIRST_TOKEN, GENERATED, PREFILL
from ds4.bench.versus import OURS, PEER, Match

# The reason why kernels are off may quote a compiler's error.
_PATH = re.compile(r"\S*/\S+")

# The suite, the row's label or position, the measure's key, and a title that may name the row.
_FIGURES: tuple[tuple[str, str | int, str, str], ...] = (
    ("length", 0, FIRST_TOKEN.key, "First token, prompt of about {}"),
    ("length", -1, PREFILL.key, "Prefill, prompt of about {}"),
    ("length", 0, DECODE.key, "Decode, prompt of about {}"),
    ("length", -1, DECODE.key, "Decode, prompt of about {}"),
    ("concurrency", -1, "total_rate", "Total of {} callers"),
    ("next-turn", "next, cold", FIRST_TOKEN.key, "Next turn's first token, cold"),
    ("next-turn", "next, at once", FIRST_TOKEN.key, "Next turn's first token, at once"),
    ("next-turn", -1, FIRST_TOKEN.key, "Next turn's first token, after a pause"),
    ("next-turn", -1, COMPUTED.key, "Next turn's prompt computed, after a pause"),
    ("agent", WHOLE_SESSION, WAIT.key, "Agent's total wait"),
    ("agent", WHOLE_SESSION, FIRST_TOKEN.key, "Agent's wait for first tokens"),
    ("agent", WHOLE_SESSION, SHARE.key, "Agent's prompts computed"),
    ("agent", WHOLE_SESSION, GENERATED.key, "Agent's replies"),
    ("agent", WHOLE_SESSION, CALLS.key, "Agent's tool calls"),
    ("speculation", "prose", DECODE.key, "Decode of prose, with ds4's drafts"),
    ("speculation", "code edit", DECODE.key, "Decode of a code edit, with ds4's drafts"),
)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column is aligned left, and the others right."""
    rule = ["---", *["---:"] * (len(headings) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, rule, *rows))


def versus_page(match: Match) -> str:
    comparison, doctor, plan = match.comparison, match.doctor, match.plan
    figures = [*_figures(comparison), (match.peak_memory.measure.label, match.peak_memory)]
    model = (doctor["model"][key] for key in ("architecture", "quantization"))
    machine = (f"{name}: {value}" for name, value in comparison.a.machine.items())
    verdicts = [
        [_plain(v["kernel"]), _plain(v["shape"]), v["outcome"], _times(v["ratio"])]
        for v in doctor["verdicts"]
    ]
    blocks = [
        f"### {OURS} beside {PEER}",
        _plain(f"Model: {match.model.name} ({', '.join(filter(None, model))})."),
        _plain(f"{'; '.join(machine)}; date: {comparison.a.created[:10]}."),
        *_warnings(comparison),
        table(("Measure", OURS, PEER, f"{OURS} ÷ {PEER}"), (_row(*each) for each in figures)),
        *footnotes({mark for _, pair in figures for mark in pair.marks}),
        ("One run of each figure." if plan.repeats == 1 else f"Medians of {plan.repeats} runs.")
        + f" {PEER} ran first. Both got the same prompts, and ds4 drafted only where a row says so."
        + " The agent's tools were listed as text." * plan.agent_tools_as_text,
        *comparison.caveats,
        _plain(f"Kernels: {_PATH.sub('…', doctor['kernels'])}."),
        table(("Kernel", "Shape", "Verdict", "Against stock"), verdicts) if verdicts else "",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _figures(comparison: Comparison) -> Iterator[tuple[str, Pair]]:
    sections = {section.suite: section for section in comparison.sections}
    for suite, place, key, title in _FIGURES:
        rows = sections[suite].rows
        label = rows[place][0] if isinstance(place, int) else place
        for pair in dict(rows)[label]:
            if pair.measure.key == key:
                yield title.format(label), pair


def _row(title: str, pair: Pair) -> list[str]:
    unit = pair.measure.unit
    ratio = ", ".join(filter(None, (_times(pair.ratio), pair.verdict)))
    return [
        title,
        show(pair.b, unit) + sign(pair.b_mark),
        show(pair.a, unit) + sign(pair.a_mark),
        ratio,
    ]


def _warnings(comparison: Comparison) -> Iterator[str]:
    for name, report in ((OURS, comparison.b), (PEER, comparison.a)):
        if report.tainted:
            yield f"**Do not trust these figures: {name} failed the known-answer check.**"
        if codes := sorted({finding.code for finding in report.all_findings}):
            yield f"Findings for {name}: {', '.join(f'`{code}`' for code in codes)}."


def _times(ratio: float | None) -> str:
    return "–" if ratio is None else f"{number(ratio)}×"


def _plain(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*|<\[]|\b_", r"\\\g<0>", printable(text, 1000))
