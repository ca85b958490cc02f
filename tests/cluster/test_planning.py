"""What rank 0 works out alone."""

import pytest

from ds4.cluster.leader import for_cluster
from ds4.cluster.memory import RankMemory, tightest
from ds4.cluster.mirror import MirroredCache
from ds4.errors import ModelError
from ds4.model.state.cache import Footprint, SequenceCache
from ds4.settings import Settings, Speculation

GB = 1 << 30


def layers(growing, recurrent=0):
    return Footprint(((1024, 1),) * growing, ((1 << 20, 1),) * recurrent)


def test_the_rank_with_the_least_memory_sets_the_budget():
    assert tightest([RankMemory(8 * GB, layers(4)), RankMemory(3 * GB, layers(4))]) == 3 * GB
    assert tightest([RankMemory(2 * GB, layers(4)), RankMemory(3 * GB, layers(4))]) == 2 * GB


def test_a_stage_whose_caches_fill_faster_lowers_the_budget():
    assert tightest([RankMemory(8 * GB, layers(2)), RankMemory(8 * GB, layers(4))]) == 4 * GB
    assert tightest([RankMemory(8 * GB, layers(2, 1)), RankMemory(8 * GB, layers(2, 2))]) < 5 * GB
    assert tightest([RankMemory(8 * GB, layers(4)), RankMemory(6 * GB, layers(2))]) == 6 * GB


@pytest.mark.parametrize("kind", ["draft-mtp", "draft-dflash"])
def test_draft_heads_are_refused(kind):
    speculation = Speculation(types=(kind,), draft_model="head")
    with pytest.raises(ModelError, match="heads do not run in a cluster"):
        for_cluster(Settings(speculation=speculation))


def test_a_whole_draft_model_stays_and_the_disk_tier_goes(tiny_model):
    speculation = Speculation(draft_model=str(tiny_model().path))
    settings = for_cluster(Settings(speculation=speculation))
    assert (settings.speculation, settings.kv_disk_space_mb) == (speculation, 0)


def test_every_operation_on_a_cache_is_mirrored():
    """One that changed only rank 0's share would give wrong logits, and no error."""
    changing_nothing = {"arrays", "nbytes", "footprint", "resumable", "mark_at", "sound_mark"}
    public = {name for name in vars(SequenceCache) if not name.startswith("_")}
    assert public - changing_nothing <= set(vars(MirroredCache))
