"""The emulator must run kernels that are known to work on Macs, and refuse faulty ones."""

import runpy

import mlx.core as mx
import mlx.nn as nn
import pytest

from tests.metal.backend import assert_close, normal, require_emulator
from tests.metal.emulator import KernelError, metal_kernel

pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules")


@pytest.fixture(autouse=True)
def _emulator():
    require_emulator()


@pytest.fixture
def shipped(monkeypatch):
    """The globals of an mlx-lm module, loaded afresh as if this were a Mac."""

    def load(module):
        with monkeypatch.context() as patch:
            patch.setattr(mx.metal, "is_available", lambda: True)
            patch.setattr(mx.fast, "metal_kernel", metal_kernel)
            return runpy.run_module(f"mlx_lm.{module}")

    return load


def rms_norm(x):
    return mx.fast.rms_norm(x.astype(mx.float32), None, 1e-6)


@pytest.mark.parametrize("name", ["gated_delta_kernel", "gated_delta_kernel_unpacked"])
def test_mlx_lm_gated_delta(shipped, name):
    module = shipped("models.gated_delta")
    q, k = (normal(seed, (2, 5, 1, 128)) / 12 for seed in range(2))
    decay, beta = (mx.sigmoid(normal(seed, (2, 5, 2))) for seed in (2, 3))
    inputs = q, k, normal(4, (2, 5, 2, 16)), decay, beta, normal(5, (2, 2, 16, 128))
    pairs = zip(module[name](*inputs), module["gated_delta_ops"](*inputs), strict=True)
    for actual, expected in pairs:
        assert_close(actual, expected, mx.float32)


def test_mlx_lm_state_space_step(shipped):
    module = shipped("models.ssm")
    shapes = [
        (2, 1, 4, 8),
        (4,),
        (2, 1, 2, 32),
        (2, 1, 2, 32),
        (4,),
        (2, 1, 4),
        (4,),
        (2, 4, 8, 32),
    ]
    inputs = [*(normal(seed, shape) for seed, shape in enumerate(shapes)), (0.001, 100.0)]
    pairs = zip(module["ssm_update_kernel"](*inputs), module["ssm_attn"](*inputs), strict=True)
    for actual, expected in pairs:
        assert_close(actual, expected, mx.float32)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_mlx_lm_norm_across_a_threadgroup(shipped, dtype):
    stream, norm = normal(0, (3, 1000)), nn.RMSNorm(1000, eps=1e-6)
    actual = shipped("kernels.norm_add_norm")["pre_norm"](stream, norm, dtype=dtype)
    assert_close(actual, rms_norm(stream), dtype)


def test_mlx_lm_gate_with_strided_inputs(shipped):
    x = normal(0, (2, 3, 4, 40), mx.bfloat16).swapaxes(1, 2)
    gate = normal(1, (2, 3, 320), mx.bfloat16)[..., ::2]
    actual = shipped("kernels.rms_norm_sigmoid_gate")["rms_norm_sigmoid_gate"](x, gate, eps=1e-6)
    expected = rms_norm(x).swapaxes(1, 2).flatten(2) * mx.sigmoid(gate.astype(mx.float32))
    assert_close(actual, expected, mx.bfloat16)


def test_mlx_lm_expert_routing(shipped):
    logits = normal(0, (9, 70))
    experts, _ = shipped("kernels.expert_routing")["expert_routing"](
        logits, mx.zeros(70), top_k=4, multiplier=1.0, score_eps=0.0, route_scale=1.0
    )
    assert experts.tolist() == mx.argsort(-logits)[:, :4].tolist()


BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
SOUND = f"""
    threadgroup float shared[64];
    uint i = thread_position_in_grid.x;
    uint t = thread_position_in_threadgroup.x;
    const device float* source = x;
    float local[2] = {{source[i], 1.0f}};
    shared[t] = local[0];
    {BARRIER} // filled
    float mirrored = shared[63 - t];
    {BARRIER} // read
    shared[t] = simd_shuffle_xor(mirrored, 1);
    out[i] = static_cast<T>(shared[t]);
"""


def run(source, inputs=1, threads=64):
    names = ["x", *(f"extra{index}" for index in range(1, inputs))]
    return metal_kernel("planted", names, ["out"], source)(
        inputs=[mx.arange(128.0)] * inputs,
        template=[("T", mx.bfloat16)],
        grid=(128, 1, 1),
        threadgroup=(threads, 1, 1),
        output_shapes=[(128,)],
        output_dtypes=[mx.bfloat16],
    )[0]


def test_the_kernel_that_faults_are_planted_in_is_sound():
    assert run(SOUND).tolist() == [i ^ 62 for i in range(128)]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (f"{BARRIER} // filled", "", "read of shared before any write"),
        (f"{BARRIER} // read", "", "race: .* of shared"),
        ("mem_threadgroup); // filled", "mem_device);", "race: read of shared"),
        (f"{BARRIER} // read", "simdgroup_barrier(mem_flags::mem_threadgroup);", "race"),
        (f"{BARRIER} // read", f"if (t < 32) {{ {BARRIER} }} else {{ {BARRIER} }}", "divergent"),
        ("shared[t] = simd", "if (t == 3) { return; } shared[t] = simd", "lane 3.* not running"),
        ("shared[t] = local", "shared[t / 2] = local", "different values"),
        ("shared[63 - t]", "shared[64 - t]", "out of bounds"),
        ("shared[64]", "shared[9000]", "32 KiB"),
        ("source[i]", "source[i + 1]", "read out of bounds: byte 512 of x"),
        ("source[i]", "source[int(i) - 1]", "read out of bounds: byte -4 of x"),
        ("source[i]", "(*(const device float4*)(x + 1))[0]", "misaligned"),
        ("local[0]", "local[t]", "array index out of bounds"),
        ("local[0]", "float(int(t) * 2000000000)", "signed overflow"),
        ("local[0]", "float(1 / t)", "division by zero"),
        ("out[i] =", "out[t] =", "different values"),
        ("out[i] =", "if (i != 77) out[i] =", r"out\[77\] is never written"),
        ("out[i] =", "((device float*)x)[i] = 0; out[i] =", "write to the input x"),
        ("static_cast<T>(shared[t])", "shared[t]", "no implicit conversion to bfloat"),
        ("const device float* source", "const constant float* source", "cannot initialize"),
        ("source = x", "source = (const device float*)shared", "address space"),
        ("float mirrored", "double mirrored", "poisoned"),
        ("local[0]", "max(local[0], t)", "ambiguous"),
    ],
)
def test_planted_faults(old, new, complaint):
    assert SOUND.count(old) == 1
    with pytest.raises(KernelError, match=complaint):
        run(SOUND.replace(old, new))


def test_a_local_that_was_never_set_is_nan():
    assert mx.isnan(run(SOUND.replace(" = {source[i], 1.0f}", ""))).all()


def test_metals_limits():
    assert run(SOUND, inputs=30).size == 128
    with pytest.raises(KernelError, match="32 buffers"):
        run(SOUND, inputs=31)
    with pytest.raises(ValueError, match="1024 threads"):
        run(SOUND, threads=2048)
