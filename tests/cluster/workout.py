"""The program of each rank in test_engine.py. One set of processes goes through all the cases.

Rank 0 drives the engine and checks it against cold runs of the whole model. A case that fails
ends the processes; one that passes prints a line of JSON.
"""

import gc
import json
import sys
from pathlib import Path

import mlx.core as mx
import pytest

from ds4.cluster.follower import Follower
from ds4.cluster.leader import Leader
from ds4.cluster.serving import join
from ds4.engine.build import build_loop
from ds4.engine.engine import Engine
from ds4.errors import ModelError
from ds4.model.forward import runner
from ds4.settings import Settings, Speculation
from tests.support.drafts import Oracle, assert_partly_accepted, open_gate
from tests.support.driving import Driver, text

POISON = {0: 201, 1: 202}
"""A pass with this token fails on that rank, after the model has written to its caches."""


class ClusterDriver(Driver):
    def __init__(self, settings, leader):
        self.folder = Path(settings.model)
        folder = leader.find(settings)

        def build():
            self.loop, self.profile = build_loop(folder, settings, leader)
            return self.loop

        self.engine = Engine(build, mx.synchronize, settings.step_timeout, leader.wait)

    def assert_cold(self, reply):
        assert reply.error is None, reply.error
        super().assert_cold(reply)


def exercise(driver, oracle):
    # Chunks without logits, beside a packed batch.
    long, short = text(40), text(5, seed=1)
    with driver.paused():
        first, second = driver.submit(long, 5, marks=(22,)), driver.submit(short, 3)
    driver.wait(first, second)
    driver.assert_cold(first)
    driver.assert_cold(second)

    # A fork from a mark.
    branch = driver.run(long[:22] + text(4, seed=2), 1)
    assert branch.resume.cached == 22
    driver.assert_cold(branch)

    # A rebuild, which is then used.
    predicted = long[:39] + text(6, seed=3)
    driver.engine.prefetch(first.ticket, predicted, ())
    assert driver.idle_status().rebuilt_tokens == 6
    turn = driver.run([*predicted, 7], 1)
    assert (turn.resume.source, turn.resume.cached) == ("rebuild", 45)
    driver.assert_cold(turn)

    # A step that raises on one rank ends one request.
    for rank, token in POISON.items():
        failed = driver.submit([*predicted, 7, token, 3], 1)
        driver.wait(failed)
        assert f"rank {rank}: RuntimeError: poisoned" in str(failed.error)

    # Drafts, partly rolled back.
    oracle.truths = [long + first.ids]
    drafted = driver.run(long, 5)
    assert drafted.ids == first.ids
    assert_partly_accepted(drafted)
    driver.assert_cold(drafted)


def lead(link, case, settings, patch):
    patch.setenv("DS4_MAC_SETTINGS", "cpu" if case.get("overlap") else "off")
    patch.setattr("ds4.engine.drafts.drafting.measure_curve", lambda *_: [(1, 1.0), (2, 1.1)])
    open_gate(patch)
    oracle = Oracle([], period=43, tree=True).install(patch)
    leader = Leader(link, case["way"])
    driver = ClusterDriver(settings, leader)
    if case.get("briefly"):
        facts = {"ids": driver.run(text(40), 4).ids}
    else:
        facts = {}
        exercise(driver, oracle)
    facts |= {
        "packing": driver.loop._executor._runner.packing.name,
        "parameters": driver.profile.parameters,
        "weight_bytes": driver.profile.weight_bytes,
        "budget": driver.idle_status().budget_bytes,
    }
    driver.close()
    del driver
    gc.collect()
    leader.dismiss()
    return facts | {"followers": link.gather(None)[1:]}


def follow(link, case, settings):
    gc.collect()
    before = mx.get_active_memory()
    follower = Follower(link, settings, case["way"])
    mx.synchronize()
    held = mx.get_active_memory() - before
    follower.follow()
    link.gather({"left": len(follower.caches) + len(follower.marks), "held": held})


def poison(rank, patch):
    marks = runner._marks

    def failing(span, batch):
        if len(span) > 1 and list(span.tokens[-2:]) == [POISON.get(rank), 3]:
            raise RuntimeError("poisoned")
        return marks(span, batch)

    patch.setattr(runner, "_marks", failing)


def main():
    link = join()
    for name, case in json.loads(sys.argv[1]).items():
        settings = Settings(
            model=case["model"],
            kernels=case.get("kernels", "off"),
            threads=1,
            prefill_chunk=32,
            kv_bits=case.get("kv_bits"),
            kv_disk_space_mb=0,
            memory_mb=(900, 300, 900)[link.rank],
            speculation=Speculation(tree_budget=8),
        )
        with pytest.MonkeyPatch.context() as patch:
            poison(link.rank, patch)
            try:
                facts = (
                    follow(link, case, settings) if link.rank else lead(link, case, settings, patch)
                )
            except ModelError as error:
                facts = {"refused": str(error)}
        print(f"\nCASE {json.dumps([name, facts])}", flush=True)
