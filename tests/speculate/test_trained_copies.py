"""SmolLM3-3B copying a function, on a first request, with the real cost gate."""

from contextlib import closing

import pytest

from ds4.chat.conversation import Thinking
from ds4.engine.request import Sampling
from ds4.service.startup import start
from ds4.settings import Settings, Speculation
from tests.support.asking import ask

pytestmark = pytest.mark.trained

FUNCTION = """\
def merge(spans):
    merged = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged
"""
LISTING = "".join(f"{n:6}\t{line}" for n, line in enumerate(FUNCTION.splitlines(True), 1))
COPY = f"{LISTING}\nWrite this function without the line numbers. Answer with only the code."
WRITE = "Write a Python function that tells whether n is prime. Answer with only the code."


def first_reply(folder, kind, *questions, prediction=""):
    settings = Settings(
        model=str(folder),
        speculation=Speculation(types=(kind,)),
        kv_disk_space_mb=0,
        memory_mb=6000,
    )
    options = {"thinking": Thinking(False), "sampling": Sampling(temperature=0), "max_tokens": 80}
    with closing(start(settings)) as service:
        return [ask(service, each, prediction=prediction, **options) for each in questions]


@pytest.fixture(scope="module")
def undrafted(smollm3_8bit):
    return dict(zip((COPY, WRITE), first_reply(smollm3_8bit, "none", COPY, WRITE), strict=True))


@pytest.mark.parametrize("question", [COPY, WRITE], ids=["numbered listing", "right prediction"])
def test_a_copy_gives_four_and_a_half_tokens_a_pass(smollm3_8bit, undrafted, question):
    plain = undrafted[question]
    prediction = plain.message.content if question == WRITE else ""
    (drafted,) = first_reply(smollm3_8bit, "auto", question, prediction=prediction)
    drafts = drafted.finished.drafts
    print(f"{1 + drafts.accepted / drafts.rounds:.2f} tokens a pass", drafts)
    assert FUNCTION.strip() in undrafted[COPY].message.content
    assert drafted.ids == plain.ids
    assert 1 + drafts.accepted / drafts.rounds >= 4.5
