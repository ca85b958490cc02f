import pytest

from ds4.settings import Ngram, NgramMod
from ds4.speculate.drafter import Context
from ds4.speculate.lookup import ngrams
from ds4.speculate.lookup.copier import Copier
from ds4.speculate.lookup.ngrams import Lookup
from ds4.speculate.lookup.pool import NgramPool
from ds4.tokens import as_tokens


def context(text):
    return Context(as_tokens(map(ord, text)), None, None, 0)


def spelt(draft):
    return draft and bytes(draft.tokens).decode()


def guess(choose, text, n=2, m=3, hits=1):
    drafter = Lookup("test", choose, Ngram(n, m, hits))
    return spelt(drafter.begin()(context(text), drafter.depth))


ALL = [ngrams.latest, ngrams.repeated_value, ngrams.dominant_value]


@pytest.mark.parametrize("choose", ALL)
def test_size_n_and_size_m_are_in_effect(choose):
    assert guess(choose, "xab12345 yab", n=2, m=3) == "123"
    assert guess(choose, "xab12345 yab", n=2, m=5) == "12345"
    assert guess(choose, "xab12345 yab", n=3) is None
    assert guess(choose, "a", n=12) is None


@pytest.mark.parametrize("choose", ALL)
def test_min_hits_is_in_effect(choose):
    assert guess(choose, "ab123 ab", hits=2) is None
    assert guess(choose, "ab123 ab123 ab", hits=2) == "123"


def test_simple_counts_keys_and_map_k_counts_values():
    assert guess(ngrams.latest, "ab123 ab456 ab", hits=2) == "456"
    assert guess(ngrams.repeated_value, "ab123 ab456 ab", hits=2) is None


def test_k4v_needs_one_value_to_dominate_the_latest_four():
    assert guess(ngrams.dominant_value, "ab123 ab456 ab") is None
    assert guess(ngrams.dominant_value, "ab123 ab123 ab456 ab") == "123"
    assert guess(ngrams.dominant_value, "ab000 " * 9 + "ab111 ab222 ab333 ab444 ab") is None


def test_the_longest_match_beats_the_latest():
    assert spelt(Copier().begin()(context("xyab123 ab456 xyab"), 3)) == "123"
    assert guess(ngrams.latest, "xyab123 ab456 xyab") == "456"


def test_a_cycle_is_drafted_past_the_end_of_the_text():
    assert guess(ngrams.latest, "-abcab", m=7) == "cabcabc"
    assert spelt(Copier().begin()(context("-abcab"), 7)) == "cabcabc"


def test_the_pool_obeys_its_sizes():
    def draft(**sizes):
        pool = NgramPool(NgramMod(**{"n_match": 3, "n_min": 1, "n_max": 4, **sizes}))
        return spelt(pool.begin()(context("zabc12345 abc"), pool.depth))

    assert draft() == "1234"
    assert draft(n_max=2) == "12"
    assert draft(n_match=4) is None
    pool = NgramPool(NgramMod(3, 3, 8))
    pool.begin()(context("abc12"), 8)
    assert pool.begin()(context("-abc"), 8) is None


def test_the_pool_says_when_it_draws_on_another_request():
    pool = NgramPool(NgramMod(3, 1, 4))
    first = pool.begin()
    assert first(context("abc1"), 4) is None
    assert not first(context("abc12345 abc"), 4).pooled
    second = pool.begin()(context("-abc"), 4)
    assert (spelt(second), second.pooled) == ("1234", True)
