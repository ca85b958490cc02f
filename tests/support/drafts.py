"""For tests of speculation, which must not depend on how fast this machine is."""

from dataclasses import dataclass

import pytest

from ds4.engine import build
from ds4.speculate.draft import Draft
from ds4.speculate.gate import CostGate


def open_gate(monkeypatch):
    """Every draft is verified in full."""

    def take_all(self, offers, load):
        return [len(offer.gains) for offer in offers]

    monkeypatch.setattr(CostGate, "size", take_all)


@dataclass
class Oracle:
    """A drafter that knows the texts in `truths`, and spoils each token at a multiple of `period`.

    With `tree`, every right token has a wrong elder sibling, so the accepted path is scattered.
    """

    truths: list
    period: int = 7
    tree: bool = False
    name = "oracle"
    depth = 4
    weight_bytes = sequence_bytes = 0

    def install(self, monkeypatch):
        monkeypatch.setattr(build, "load_drafters", lambda *args, **kwargs: [self])
        return self

    def passes(self, depth):
        return 0

    def begin(self):
        return self.propose

    def propose(self, context, depth):
        known = len(context.tokens)
        truth = next((t for t in self.truths if t[:known] == list(context.tokens)), [])
        ahead = enumerate(truth[known : known + depth], known)
        chain = [token if at % self.period else _other(token) for at, token in ahead]
        if not chain:
            return None
        if not (self.tree and context.tree_budget):
            return Draft(chain, support=16)
        tokens = [token for right in chain for token in (_other(_other(right)), right)]
        parents = [2 * (node // 2) for node in range(len(tokens))]
        return Draft(tokens, parents, [0.9] * len(tokens))


def _other(token):
    return token % 100 + 101 if token <= 100 else token - 100


def assert_same_reply(speculated, plain):
    assert speculated.ids == plain.ids
    assert speculated.logprobs == pytest.approx(plain.logprobs, abs=1e-3)
    assert speculated.outcome.reason == plain.outcome.reason


def assert_partly_accepted(*replies):
    drafted = sum(reply.outcome.drafts.drafted for reply in replies)
    accepted = sum(reply.outcome.drafts.accepted for reply in replies)
    assert 0 < accepted < drafted
