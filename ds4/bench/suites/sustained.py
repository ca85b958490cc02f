"""One long generation, with what the server uses while it runs."""

from ds4.bench.client.process import Sample, sampling
from ds4.bench.figures import median, show
from ds4.bench.harness.bench import Bench
from ds4.bench.report import Chart, Measure, Section, Series
from ds4.bench.suites.tables import (
    DECODE,
    GENERATED,
    TOTAL,
    Figure,
    headline,
    medians,
    table_row,
)

# Each key is the attribute of Sample that holds the figure.
_CPU = Measure(key="cpu_percent", label="CPU", unit="%")
_MEMORY = Measure(key="memory_bytes", label="Memory", unit="bytes", better="lower")
_GPU = Measure(key="gpu_bytes", label="GPU memory", unit="bytes", better="lower")


def run(bench: Bench) -> Section:
    plan = bench.plan
    bench.announce(f"sustained: {plan.sustained_tokens:,} tokens")
    prompt = bench.chat(plan.short_prompt, plan.sustained_tokens)
    with sampling(bench.client.endpoint, plan.sample_seconds) as samples:
        replies = bench.fresh(prompt)
    cpu, memory, gpu = (_line(samples if replies else [], m) for m in (_CPU, _MEMORY, _GPU))
    values = medians(replies, GENERATED, TOTAL, DECODE) | {
        _CPU.key: Figure(median(y for _, y in cpu.points)),
        _MEMORY.key: Figure(_peak(memory)),
        _GPU.key: Figure(_peak(gpu)),
    }
    row = table_row("one reply", values)
    charts = []
    if cpu.points:
        sentence = (
            f"The server uses {show(row.values[_CPU.key], '%')} of a core at the median, and"
            f" {show(_peak(cpu), '%')} at the most."
        )
        charts.append(Chart(title="CPU", sentence=sentence, x_label="seconds", series=[cpu]))
    if held := [line for line in (memory, gpu) if line.points]:
        sentence = " ".join(map(_growth, held))
        charts.append(Chart(title="Memory", sentence=sentence, x_label="seconds", series=held))
    method = "One long reply, with the server sampled from another thread. CPU is the median"
    method += " and memory the peak."
    if replies and not cpu.points:
        method += (
            " Neither was sampled: the server's process is not visible from here."
            if samples
            else " The reply ended before the first sample."
        )
    return Section(
        suite="sustained",
        title="Sustained generation",
        method=method,
        row_title="Run",
        measures=[GENERATED, TOTAL, DECODE, _CPU, _MEMORY, _GPU],
        rows=[row],
        charts=charts,
        headlines=headline(_MEMORY, row, "peak in a long reply"),
    )


def _line(samples: list[Sample], measure: Measure) -> Series:
    pairs = [(round(sample.seconds, 3), getattr(sample, measure.key)) for sample in samples]
    known = [(x, y) for x, y in pairs if y is not None]
    return Series(label=measure.label, unit=measure.unit, points=known, dashed=measure is _GPU)


def _peak(line: Series) -> float | None:
    return max((y for _, y in line.points), default=None)


def _growth(line: Series) -> str:
    start = show(line.points[0][1], "bytes")
    return f"{line.label} starts at {start} and peaks at {show(_peak(line), 'bytes')}."
