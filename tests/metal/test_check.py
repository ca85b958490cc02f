"""The self-check must pass the real kernels, and catch a fault planted in any of them."""

import pytest

from ds4.kernels.metal.check import judge
from ds4.kernels.metal.ops import MetalOps
from ds4.metal.library import FOLDER, Library
from tests.metal.backend import Backend, require_emulator
from tests.metal.cases import (
    ADD_NORM,
    ATTEND,
    DELTA,
    EVERY_CASE,
    PACK,
    PACK_8BIT,
    PROLOGUE,
    RESTORE,
    RESTORE_8BIT,
    SAMPLE,
)

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
BARRIERS = [
    f"{BARRIER}\n  x = neutral;",
    f"{BARRIER}\n  return x;",
    f"{BARRIER}\nif (id < COLUMNS)",
]
DELTA_BARRIER = f"{BARRIER}\n\n  const device T* token"


def name_of(value):
    return getattr(value, "kernel", None)


def compare(case, backend):
    return judge(case, MetalOps(backend.library, [case]), clock=None, ratio=2.0)


@pytest.mark.parametrize("case", EVERY_CASE, ids=name_of)
def test_the_real_kernels_pass(case):
    verdict = compare(case, Backend())
    assert (verdict.outcome, verdict.detail) == ("kept", "")


@pytest.mark.parametrize("case", EVERY_CASE, ids=name_of)
def test_every_trial_and_workload_reaches_its_kernel(case):
    def refuse(**_):
        raise LookupError

    for run in (*case.trials(), *case.workloads()):
        with pytest.raises(LookupError):
            run(MetalOps(Library(refuse), [case]))


def test_cases_are_stored_under_different_names():
    assert len({(case.kernel, case.shape) for case in EVERY_CASE}) == len(EVERY_CASE) > 10


@pytest.mark.parametrize(
    ("case", "old", "new"),
    [
        (ATTEND, "part += dot", "part -= dot"),
        (ATTEND, "sum[h][i] *= fade", "sum[h][i] *= 1.0f"),
        (ATTEND, "faded + simd_shuffle_xor", "faded - simd_shuffle_xor"),
        (ATTEND, "task[2] + split * task[4]", "split * task[4]"),
        (ATTEND, "metal::min(position, end - 1)", "metal::min(position, end)"),
        (ATTEND, "exp(partial[SIZE] - peak)", "exp(peak - partial[SIZE])"),
        (ATTEND, "mass += metal::fast::exp(sink", "mass -= metal::fast::exp(sink"),
        (DELTA, "value - recalled", "value + recalled"),
        (DELTA, "channel * TAPS + tap", "channel * TAPS + PAST - tap"),
        (DELTA, "mean_square + eps", "mean_square"),
        (DELTA, "history + sequence * PAST * CHANNELS", "history"),
        (DELTA, "at = rows + slot", "at = rows"),
        (DELTA, "memory[i] *= fade;", ""),
        (DELTA, "key_head, head);\n    float", "head % KEY_HEADS, head);\n    float"),
        (ATTEND, "all_partials[task[7]]", "all_partials[0]"),
        (ADD_NORM, "/ WIDTH + eps", "/ WIDTH"),
        (ADD_NORM, " * ds4::load4(weight, column)", ""),
        (ADD_NORM, "column) + ds4::load4(y", "column) - ds4::load4(y"),
        (PROLOGUE, "/ SIZE + eps", "/ SIZE"),
        (PROLOGUE, "is_query ? query_weight : key_weight", "query_weight"),
        (PROLOGUE, "a * cosine - b * sine", "a * cosine + b * sine"),
        (PROLOGUE, "turns + row * SIZE", "turns"),
        (PROLOGUE, "gate < 0.0f", "gate > 0.0f"),
        (PACK, "(span[1] + row) % span[0]", "row"),
        (RESTORE, "uint4(0u)", "uint4(1u)"),
        (PACK_8BIT, "metal::abs(x[i])", "x[i]"),
        (RESTORE_8BIT, "code - 256", "256 - code"),
        (SAMPLE, "s + gumbel", "s - gumbel"),
        (SAMPLE, "top_k > 0", "false"),
        (SAMPLE, "min_p > 0.0f", "false"),
        (SAMPLE, "< allowed", "< 2.0f * allowed"),
    ],
    ids=name_of,
)
def test_a_planted_error_is_found_wrong(case, old, new):
    backend = Backend(old, new)
    assert compare(case, backend).outcome == "wrong"
    assert backend.edits


@pytest.mark.parametrize(
    ("case", "barrier"),
    [
        *((ATTEND, barrier) for barrier in BARRIERS),
        (ADD_NORM, BARRIERS[0]),
        *((SAMPLE, barrier) for barrier in BARRIERS[:2]),
        (DELTA, DELTA_BARRIER),
    ],
    ids=name_of,
)
def test_the_emulator_misses_no_removed_barrier(case, barrier):
    require_emulator()
    verdict = compare(case, Backend(barrier, barrier.removeprefix(BARRIER)))
    assert verdict.outcome == "failed"
    assert "race" in verdict.detail


def test_those_are_all_the_barriers():
    texts = [path.read_text() for path in FOLDER.glob("*.metal")]
    assert sum(text.count("_barrier(") for text in texts) == len([*BARRIERS, DELTA_BARRIER])
