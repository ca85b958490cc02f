"""Random histories through the real service: the cache may change time, but never results.

For a deeper search, raise DS4_TEST_HISTORIES and DS4_TEST_STEPS, or change DS4_TEST_SEED.
"""

import logging
import os
import queue
import shutil
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from logging.handlers import BufferingHandler
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from mlx_lm.utils import load_model

from ds4.cache import marks
from ds4.cache.disk import saving, tier
from ds4.chat.conversation import Chat, Message, Thinking
from ds4.engine.loop import StepLoop
from ds4.model.state.layer_state import Window
from ds4.service import startup
from ds4.service.events import Failed, Finished, Scored, Started
from ds4.service.requests import ChatRequest, Generation
from ds4.settings import Settings
from tests.support.disk import flip_byte, stored_bytes, stored_files, useless_files
from tests.support.driving import PATIENCE, WIDE

HISTORIES = int(os.environ.get("DS4_TEST_HISTORIES", "4"))
SEED = int(os.environ.get("DS4_TEST_SEED", "1"))
STEPS = int(os.environ.get("DS4_TEST_STEPS", "7"))
MOST_MESSAGES = 7

SYSTEMS = ((), (Message("system", "Be brief, and be kind to every one of the users."),))
picks = st.integers(0, 5)
texts = st.sampled_from(["Hi", "Why?", "Say what you know of the sea", "Say what you know of ice"])
setups = st.fixed_dictionaries(
    {
        "checkpoint_mb": st.sampled_from([None, 1, 2]),
        "memory_mb": st.sampled_from([64, 6]),
        "kv_disk_space_mb": st.sampled_from([1, 64]),
        "rebuild": st.sampled_from(["background", "lazy"]),
        "prefill_chunk": st.sampled_from([2048, 16]),
    }
)


@dataclass(frozen=True)
class Manner:
    think: bool
    echo: bool
    limit: int
    choices: int
    then: str
    """These are rules too, but Hypothesis leaves some rules out of most histories."""


manners = st.builds(
    Manner,
    think=st.booleans(),
    echo=st.booleans(),
    limit=st.sampled_from([20, 3, 8]),
    choices=st.sampled_from([1, 1, 2]),
    then=st.sampled_from(["pause", "go on", "go on", "restart"]),
)


@cache
def stock_model(folder):
    return load_model(folder)[0]


def assert_cold(folder, prompt, scored):
    tokens = [*prompt, *(event.token.id for event in scored[:-1])]
    logits = stock_model(folder)(mx.array([tokens]))[0, len(prompt) - 1 :]
    cold = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    for row, event in zip(cold, scored, strict=True):
        assert [c.logprob for c in event.top] == pytest.approx(
            [row[c.id] for c in event.top], abs=2e-3
        )


def held_bytes(checkpoints):
    checkpoints = list(checkpoints)
    shared = {mark for checkpoint in checkpoints for mark in checkpoint.cache.marks.values()}
    return sum(each.cache.nbytes for each in checkpoints) + sum(mark.nbytes for mark in shared)


def chunk_bytes(cache):
    """A window holds the latest chunk until its next update, in the budget's working space."""
    windows = [part for part in cache.stateful if isinstance(part, Window) and part.arrays()]
    return sum(max(0, w.arrays()[0].shape[2] - w.rows) * w.bytes_per_token() for w in windows)


def audit(loop):
    """Runs on the engine thread, after every step and every piece of background work."""
    store, running = loop.cache._store, loop.scheduler.running
    assert store.nbytes == held_bytes(store) <= store.limits.most
    assert all(len(checkpoint.keys) == checkpoint.cache.length for checkpoint in store)
    for sequence in running:
        held = held_bytes([sequence.checkpoint]) - chunk_bytes(sequence.checkpoint.cache)
        assert held <= sequence.reserved_bytes
    assert store.nbytes + sum(each.reserved_bytes for each in running) <= loop.budget.cache_bytes
    assert loop.cache._disk.store.nbytes <= loop.cache._disk.store.limit


class Conversations(RuleBasedStateMachine):
    """What a rule does never depends on timing, though what the engine does may."""

    def __init__(self, folder, sources):
        super().__init__()
        self.folder, self.sources = folder, sources
        self.root = Path(tempfile.mkdtemp())
        self.chats = [(*SYSTEMS[1], Message("user", "Hello"))]
        self.service = None
        self.damaged = False
        self.errors = BufferingHandler(1000)
        self.errors.setLevel(logging.ERROR)
        logging.getLogger("ds4").addHandler(self.errors)

    @initialize(setup=setups)
    def start(self, setup):
        fixed = {"kernels": "off", "kv_disk_dir": self.root, "kv_cache_min_tokens": 24}
        self.service = startup.start(Settings(model=str(self.folder), **fixed, **setup))
        self.setup = setup

    def teardown(self):
        if self.service:
            self.service.close()
        logging.getLogger("ds4").removeHandler(self.errors)
        shutil.rmtree(self.root)
        self.nothing_has_failed()

    @rule(system=st.sampled_from(SYSTEMS), text=texts, manner=manners)
    def new_chat(self, system, text, manner):
        self.converse([(*system, Message("user", text))], manner)

    @rule(text=texts, manner=manners, picks=st.lists(picks, min_size=1, max_size=3))
    def turns(self, picks, text, manner):
        self.converse([self.sequel(pick, text) for pick in picks], manner)

    @rule(pick=picks, back=picks, text=texts, manner=manners)
    def edit(self, pick, back, text, manner):
        chat = self.chat(pick)
        users = [index for index, message in enumerate(chat) if message.role == "user"]
        self.converse([(*chat[: users[-1 - back % len(users)]], Message("user", text))], manner)

    @rule(pick=picks, manner=manners)
    def regenerate(self, pick, manner):
        chat = self.chat(pick)
        self.converse([chat[:-1] if chat[-1].role == "assistant" else chat], manner)

    @rule(pick=picks, text=texts, manner=manners, events=st.integers(0, 6))
    def cancel(self, pick, text, manner, events):
        messages = self.sequel(pick, text)
        turn, inbox = self.submit(messages, manner)
        for _ in range(events):
            if isinstance(inbox.get(timeout=PATIENCE), Finished):
                break
        turn.close()
        self.chats.append(messages)
        self.follow(manner)

    @rule(letter=st.sampled_from("abc"), manner=manners)
    def evict(self, letter, manner):
        self.converse([(Message("user", letter * 250),)], replace(manner, choices=1))
        self.chats.pop()

    @rule(setup=setups, killed=st.booleans(), damage=st.none() | picks, manner=manners)
    def restart(self, setup, killed, damage, manner):
        if killed:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(StepLoop, "close", lambda loop: loop.cache._disk.store.close())
                self.service.close()
        self.service.close()
        self.start(setup)
        self.pause()
        if damage is not None and (paths := stored_files(self.root)):
            flip_byte(paths[damage % len(paths)], -1)
            self.damaged = True
        self.regenerate(0, manner)

    def follow(self, manner):
        if manner.then == "restart":
            self.service.close()
            self.start(self.setup)
        if manner.then != "go on":
            self.pause()

    @rule()
    def pause(self):
        self.service.wait_until_idle()
        status = self.service.status()
        assert (status.running, status.waiting, status.rebuilds_queued) == (0, 0, 0)
        assert status.disk_bytes == stored_bytes(self.root)
        assert self.damaged or not useless_files(self.root)
        assert status.rebuilt_tokens_used + status.rebuilt_tokens_wasted <= status.rebuilt_tokens

    @invariant()
    def nothing_has_failed(self):
        assert not self.errors.buffer, logging.Formatter().format(self.errors.buffer[0])

    def chat(self, pick):
        return self.chats[-1 - pick % len(self.chats)]

    def sequel(self, pick, text):
        chat = self.chat(pick)
        if chat[-1].role == "user":
            return chat
        return (*(chat if len(chat) < MOST_MESSAGES else chat[:-2]), Message("user", text))

    def submit(self, messages, manner):
        chat, inbox = Chat(messages, thinking=Thinking(manner.think)), queue.SimpleQueue()
        generation = Generation(max_tokens=manner.limit, n=manner.choices, logprobs=4)
        return self.service.submit(ChatRequest(chat, generation), inbox.put), inbox

    def converse(self, chats, manner):
        turns = [self.submit(messages, manner) for messages in chats]
        for messages, (turn, inbox) in zip(chats, turns, strict=True):
            scored, replies = [[] for _ in range(manner.choices)], []
            while len(replies) < manner.choices:
                event = inbox.get(timeout=PATIENCE)
                self.nothing_has_failed()
                assert not isinstance(event, Failed)
                if isinstance(event, Started):
                    self.sources.add(event.cache_source)
                elif isinstance(event, Scored):
                    scored[event.choice].append(event)
                elif isinstance(event, Finished):
                    replies.append(event.message)
            turn.close()
            for events in scored:
                assert_cold(self.folder, turn.prompt.tokens, events)
            reply = replies[0] if manner.echo else replace(replies[0], reasoning=None)
            self.chats.append((*messages, reply))
        self.follow(manner)


def test_warm_equals_cold_and_the_bytes_are_true(tiny_model, architecture, monkeypatch):
    def audited(work):
        return lambda loop: (work(loop), audit(loop))[0]

    monkeypatch.setattr(StepLoop, "step", audited(StepLoop.step))
    monkeypatch.setattr(StepLoop, "background", audited(StepLoop.background))
    monkeypatch.setattr(marks, "_SHORTEST_STRIDE", 64)
    monkeypatch.setattr(tier, "BUSY_SECONDS", 0)
    monkeypatch.setattr(saving, "MARK_GAP", 8)
    monkeypatch.setattr(saving, "PIECE_BYTES", 64_000)
    folder, sources = tiny_model(architecture, config=WIDE).path, set()
    run_state_machine_as_test(
        seed(SEED)(lambda: Conversations(folder, sources)),
        settings=settings(
            max_examples=HISTORIES,
            stateful_step_count=STEPS,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert {"memory", "disk"} <= sources
