import mlx.core as mx
import mlx_lm
import pytest

from ds4.errors import Ds4Error, ModelError
from ds4.kernels.ops import Ops
from ds4.kernels.selection import select_ops
from ds4.model.architectures.towers.loading import find_vision
from ds4.model.library.catalogue import Catalogue
from ds4.model.loading import load_module, weight_bytes
from ds4.model.quantize import copy, divergence, writing
from ds4.model.quantize.divergence import compare, streamed_logits
from ds4.model.quantize.sensitivity import choose_wide
from ds4.model.source.find import find_model
from ds4.paths import quantized_folder
from ds4.settings import Settings
from tests.support.folders import prepared

TOKENS = list(range(3, 23))


@pytest.fixture(autouse=True)
def _short_texts(monkeypatch):
    monkeypatch.setattr(copy, "fixed_tokens", lambda *_: TOKENS)


def quietly(*_):
    pass


def stock_logits(path):
    return mlx_lm.utils.load_model(path)[0](mx.array([TOKENS]))[0]


def test_the_reported_divergence_is_that_of_the_copy_in_mlx_lm(tiny_model, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 20_000)
    original = find_model(str(tiny_model("qwen3_5", script=None).path), False)
    made = copy.quantize(original, 4, select_ops(Settings(threads=1)), quietly)
    assert Catalogue().find("tiny-qwen3_5-4bit").path == made.path
    assert len(list(made.path.glob("*.safetensors"))) > 1

    wanted, got = (
        x - mx.logsumexp(x, -1, True) for x in map(stock_logits, (original.path, made.path))
    )
    nats = (mx.exp(wanted) * (wanted - got)).sum(-1).mean().item()
    assert made.divergence.nats == pytest.approx(nats, rel=0.02)
    assert made.divergence.nats < made.plain.nats
    parts = mlx_lm.utils.load_model(made.path)[0].named_modules()
    wide = {path for path, part in parts if getattr(part, "bits", 0) == 8}
    assert wide == {path for trial in made.trials if trial.widened for path in trial.paths} != set()


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5", "gemma4"])
def test_a_copy_keeps_its_vision_tower(vision_model, family):
    original = find_model(str(vision_model(family).path), False)
    made = copy.quantize(original, 8, select_ops(Settings(threads=1)), quietly)
    source = find_model(made.name, False)
    assert made.divergence.nats < 0.01
    assert find_vision(source, prepared(source.path).runner).family == family


@pytest.mark.usefixtures("real_freezing")
def test_a_run_holds_one_layer_at_a_time(tiny_model):
    source = find_model(str(tiny_model(script=None).path), False)
    module, held = load_module(source), []
    layer_bytes, ops = weight_bytes(module.layers[0]), select_ops(Settings(threads=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx, "clear_cache", lambda: held.append(mx.get_active_memory()))
        # The KV cache would grow by about as much as a tiny layer takes.
        patch.setattr(divergence, "make_prompt_cache", lambda _: None)
        logits = streamed_logits(module, TOKENS[:1], ops)
    assert len(held) > 1
    assert held[-1] - held[0] < layer_bytes / 2
    assert compare(stock_logits(source.path)[:1], logits).nats < 1e-5


def test_groups_are_widened_by_their_gain_within_one_bit_a_weight():
    sizes = {"good": 10, "better": 10, "next": 10, "dull": 2, "huge": 68}
    removed = {"good": 0.3, "better": 0.4, "next": 0.2, "dull": 0.02}
    trials = choose_wide(sizes, 4, lambda name, _paths: removed[name])
    assert [trial.name for trial in trials if trial.widened] == ["better", "good"]


def test_a_failure_leaves_the_earlier_copy(tiny_model):
    original = find_model(str(tiny_model().path), False)
    made = copy.quantize(original, 8, Ops(), quietly)

    def cancel(*_):
        raise Ds4Error("cancelled")

    with pytest.raises(Ds4Error, match="cancelled"):
        copy.quantize(original, 8, Ops(), cancel)
    assert list(quantized_folder().iterdir()) == [made.path]
    with pytest.raises(ModelError, match="already 8-bit"):
        copy.quantize(find_model(made.name, False), 4, Ops(), quietly)
