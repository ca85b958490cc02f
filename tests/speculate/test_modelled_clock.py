"""With overlap, a draft must pay for the pipeline that it empties."""

from pathlib import Path

import pytest
from tokenizers import Tokenizer

from ds4.engine.executor import Executor
from scripts.modelled_clock import TINY_CONFIG, Machine, speedup

MACHINES = [Machine(150, 0.4, 0.1), Machine(300, 1.2, 0.26)]


@pytest.fixture
def folder(tiny_model):
    return tiny_model(script=None, config=TINY_CONFIG).path


@pytest.fixture(scope="module")
def prose(smollm2):
    text = (Path(__file__).parents[1] / "kernels" / "prose.txt").read_text()
    return Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(text).ids


@pytest.mark.parametrize("machine", MACHINES, ids=str)
def test_prose_is_no_slower_and_no_lookup_waits_for_a_token(folder, prose, machine, monkeypatch):
    waits, execute = [], Executor.execute
    monkeypatch.setattr(
        Executor, "execute", lambda own, batch: (waits.append(not batch), execute(own, batch))[1]
    )
    assert speedup(folder, machine, prose[:200], prose[200:500]) >= 0.99
    # Each of the two replies waits once for its last token, and has one step to close.
    assert sum(waits) == 4


@pytest.mark.parametrize("machine", MACHINES, ids=str)
def test_a_copy_is_still_drafted(folder, prose, machine):
    assert speedup(folder, machine, prose[:200], prose[:200]) > 2
