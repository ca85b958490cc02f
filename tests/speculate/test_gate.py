"""The gate and the choice of drafter, given made-up costs."""

from ds4.settings import Ngram
from ds4.speculate.acceptance import Acceptance
from ds4.speculate.draft import Draft
from ds4.speculate.drafter import Context
from ds4.speculate.gate import CostGate, Load, Offer
from ds4.speculate.lookup import ngrams
from ds4.speculate.lookup.ngrams import Lookup
from ds4.speculate.speculator import Candidate, Speculator
from ds4.tokens import as_tokens

ONE, EIGHT = Load(1, 100), Load(8, 800)
FLAT_TO_FOUR = [(1, 1.0), (4, 1.1), (32, 8.0)]
LINEAR = [(1, 1.0), (2, 2.0)]


def gate_with(curve):
    gate = CostGate(curve)
    for load in (ONE, EIGHT) * 3:
        gate.record(load, 0, 1.0)
    return gate


def offer(chance, seconds=0.0):
    return Offer([chance**depth for depth in range(1, 17)], [seconds] * 16 if seconds else ())


def test_drafts_grow_with_acceptance():
    gate = gate_with([(1, 1.0), (32, 4.1)])
    sizes = [gate.size([offer(chance)], ONE)[0] for chance in (0.05, 0.5, 0.8, 0.99)]
    assert 0 == sizes[0] < sizes[1] < sizes[2] < sizes[3] == 16


def test_no_draft_where_rows_cost_their_full_price():
    assert gate_with(LINEAR).size([offer(0.99)], ONE) == [0]


def test_a_full_batch_leaves_no_room_for_what_pays_alone():
    gate = gate_with(FLAT_TO_FOUR)
    assert gate.size([offer(0.7)], ONE) == [3]
    assert gate.size([offer(0.7)] * 8, EIGHT) == [0] * 8


def test_rows_go_to_the_sequence_that_gains_most():
    gate = gate_with([(1, 1.0), (12, 1.1), (32, 9.0)])
    assert gate.size([offer(0.3), offer(0.95), *[Offer(())] * 6], EIGHT)[:2] == [1, 3]


def test_one_lucky_sequence_does_not_slow_the_rest_of_a_batch():
    gate = gate_with([(1, 1.0), (32, 4.1)])
    assert gate.size([offer(0.95), *[Offer(())] * 7], EIGHT) == [0] * 8
    assert all(gate.size([offer(0.95)] * 8, EIGHT))


def test_a_slow_drafter_is_not_run():
    gate = gate_with(FLAT_TO_FOUR)
    assert gate.size([offer(0.7, seconds=0.1)], ONE) == [3]
    assert gate.size([offer(0.7, seconds=0.8)], ONE) == [0]


def test_slow_rounds_close_the_gate_and_time_reopens_it():
    gate = gate_with(FLAT_TO_FOUR)
    for _ in range(60):
        if rows := gate.size([offer(0.6)], ONE)[0]:
            gate.record(ONE, rows, 4.0)
    assert gate.size([offer(0.6)], ONE) == [0]
    for _ in range(2000):
        gate.record(ONE, 0, 1.0)
    assert gate.size([offer(0.6)], ONE) != [0]


def test_only_a_sure_lookup_is_drafted_before_a_plain_step_has_been_timed():
    gate = CostGate(FLAT_TO_FOUR)
    assert gate.size([offer(0.9)], ONE) == [3]
    assert gate.size([offer(0.7)], ONE) == gate.size([offer(0.99, seconds=0.01)], ONE) == [0]


def test_acceptance_follows_what_really_came():
    right, wrong = Acceptance(lookup=False), Acceptance(lookup=False)
    for _ in range(20):
        right.score(Draft([1, 2]), [1, 2, 3])
        wrong.score(Draft([1, 2]), [9])
    assert right.chain_gains(2)[1] > 0.85
    assert wrong.chain_gains(2)[0] < 0.2
    for _ in range(500):
        wrong.fade()
    assert wrong.chain_gains(2)[0] > 0.6


def test_the_first_listed_drafter_with_a_good_draft_is_used():
    short, long, silent = (
        Lookup("test", ngrams.latest, sizes) for sizes in (Ngram(10, 2), Ngram(10, 3), Ngram(30, 3))
    )

    def drafted(*drafters):
        speculator = Speculator(drafters, gate_with(FLAT_TO_FOUR))
        context = Context(as_tokens([*b"0123456789abc 0123456789"]), None, None, 0)
        (draft,) = speculator.draft([Candidate(speculator.lanes(), context, 16)], ONE)
        return bytes(draft.tokens)

    assert (drafted(short, long), drafted(silent, long, short)) == (b"ab", b"abc")
