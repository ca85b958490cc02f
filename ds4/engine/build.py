"""Loads a model and assembles the step loop around it, on the MLX thread."""

import gc
import logging
import time

import mlx.core as mx

from ds4.allocator import return_freed_memory
from ds4.cache.budget import Budget
from ds4.cache.identity import weights_identity
from ds4.cache.prefix_cache import PrefixCache
from ds4.engine.batch import ChunkSizer
from ds4.engine.drafts.drafting import Drafting
from ds4.engine.executor import Executor
from ds4.engine.host import Host
from ds4.engine.images import ImageEncoder
from ds4.engine.loop import StepLoop
from ds4.engine.scheduler import Scheduler
from ds4.engine.status import Profile
from ds4.kernels.reference_sampling import Draw
from ds4.model import device, memory
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span
from ds4.model.memory import MB
from ds4.model.source.source import ModelSource
from ds4.settings import Settings
from ds4.speculate.loading import load_drafters

log = logging.getLogger(__name__)

_WARM_UP = (1, 2, 3, 4)


def build_loop(
    source: ModelSource, settings: Settings, host: Host | None = None
) -> tuple[StepLoop, Profile]:
    host = host or Host()
    device.borrow_cpu_stream()
    weights = weights_identity(source, settings.adapter) if settings.kv_disk_space_mb else None
    return_freed_memory()  # Loading the tokenizer leaves many freed pages.
    model, most_bytes = host.prepare(source, settings)
    runner = model.runner
    drafters = load_drafters(source, runner, settings)
    weight_bytes = model.weight_bytes + sum(drafter.weight_bytes for drafter in drafters)
    allowance = memory.draw(most_bytes, weight_bytes, settings, host.shares_memory)
    budget = Budget(allowance, runner.footprint, sum(d.sequence_bytes for d in drafters))
    context = budget.context(settings.context, source.context)
    log.info(
        "Memory: %.0f MB in all, %.0f MB of weights, %.0f MB for caches; context %d tokens",
        *(size / MB for size in (budget.total_bytes, budget.weight_bytes, budget.cache_bytes)),
        context,
    )
    log.info("Batches: %s", runner.packing.value)
    verdicts = host.calibrate(runner)
    chunks = ChunkSizer(device.matmul_tile(), settings.prefill_chunk, _warm_up(runner))
    tree_budget = settings.speculation.tree_budget
    drafting = Drafting(drafters, runner, budget, tree_budget) if drafters else None
    limits = budget.store_limits(settings, source.context)
    cache = PrefixCache(runner, budget, limits, settings, source.name, weights)
    scheduler = Scheduler(cache, budget, chunks, drafting, settings.max_batch)
    executor = Executor(runner, chunks, device.overlaps_steps())
    vision = host.find_vision(source, runner)
    if isinstance(vision, str) and source.config.get("vision_config"):
        log.warning("This model serves text only: %s", vision)
    images = ImageEncoder(vision, budget, cache, context)
    loop = StepLoop(scheduler, executor, images, cache, budget)
    device.release_pool()  # The probes and the warm-up leave their caches in it.
    return_freed_memory()
    memory.wire()
    return loop, Profile(
        architecture=model.architecture,
        parameters=model.parameters,
        quantization=model.quantization,
        weight_bytes=model.weight_bytes,
        vocabulary=runner.vocabulary,
        context=context,
        context_beside_tower=images.context,
        kernels=runner.ops.name,
        verdicts=verdicts,
        vision=None if isinstance(vision, str) else vision.family,
        vision_refusal=vision if isinstance(vision, str) else "",
    )


def release_thread() -> None:
    """Frees the model and gives its memory back. Its arrays belong to this thread's streams."""
    gc.collect()
    mx.synchronize()
    mx.clear_cache()
    memory.give_back()
    device.release_streams()
    return_freed_memory()


def _warm_up(runner: Runner) -> float:
    """Runs a first pass. Returns its tokens a second, as a low guess at the prefill rate."""
    started = time.perf_counter()
    logits = runner.forward([Span(runner.new_cache(), _WARM_UP)]).logits
    assert logits is not None
    mx.eval(logits)
    seconds = time.perf_counter() - started
    mx.eval(runner.ops.sample(logits, [Draw(0, 1.0, top_k=20, top_p=0.9)]))
    return len(_WARM_UP) / seconds
