"""Drives the real engine with token ids, below the chat layer."""

import os
import threading
from contextlib import contextmanager

import pytest

from ds4.engine.build import build_loop, release_thread
from ds4.engine.engine import Engine
from ds4.engine.request import Request, Sampling
from ds4.model.source.find import find_model
from ds4.settings import Settings, Speculation
from tests.support.reference import cold_logprobs

PATIENCE = 120

WIDE = {"num_key_value_heads": 2, "num_attention_heads": 2, "head_dim": 64}
"""Makes a qwen3 cache half a megabyte for each 256 tokens, so that budgets in MB bite."""


def text(length, seed=0):
    """Token ids that differ from the first one on for different seeds."""
    return [(17 * seed + 3 * i * i + (seed + 1) * i) % 199 + 1 for i in range(length)]


class Reply:
    """A listener that records. `on_token(reply)` runs on the engine thread after each token."""

    def __init__(self, prompt, on_token=None, on_progress=None):
        self.prompt = list(getattr(prompt, "tokens", prompt))
        self.scores = []
        self.tokens = []
        self.progressed = []
        self.forced = []
        self.mask = None
        self.resume = self.outcome = self.error = self.ticket = None
        self.ended = threading.Event()
        self._on_token = on_token or (lambda reply: False)
        self._on_progress = on_progress or (lambda reply: None)

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def logprobs(self):
        return [token.logprob for token in self.tokens]

    def start(self, resume):
        self.resume = resume

    def progress(self, computed):
        self.progressed.append(computed)
        self._on_progress(self)

    def score_prompt(self, tokens):
        self.scores += tokens

    def push(self, token):
        self.tokens.append(token)
        return bool(self._on_token(self))

    def take_forced(self):
        forced, self.forced = self.forced, []
        return forced

    def allowed(self):
        return self.mask

    def inevitable(self):
        return []

    def finish(self, outcome):
        self.outcome = outcome
        self.ended.set()

    def fail(self, error):
        self.error = error
        self.ended.set()


class Driver:
    def __init__(self, folder, **settings):
        self.folder = folder
        settings.setdefault("kv_disk_space_mb", 4096 if "kv_disk_dir" in settings else 0)
        # Stock ops, unless the run asks for the Metal kernels by name.
        kernels = "auto" if os.environ.get("DS4_MAC_SETTINGS") == "metal" else "off"
        settings = Settings(
            model=str(folder),
            **{"speculation": Speculation(types=("none",)), "kernels": kernels, **settings},
        )

        def build():
            self.loop, self.profile = build_loop(find_model(str(folder), False), settings)
            return self.loop

        self.engine = Engine(build, release_thread, settings.step_timeout)

    def submit(
        self, prompt, max_tokens=6, *, on_token=None, on_progress=None, mask=None, **options
    ):
        """Greedy and scored unless `options`, fields of Request or Sampling, say otherwise."""
        own = {name: options.pop(name) for name in Request.__annotations__ if name in options}
        request = Request(
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=Sampling(**{"temperature": 0, **options}),
            constrained=mask is not None,
            **{"logprobs": 0, **own},
        )
        reply = Reply(prompt, on_token, on_progress)
        reply.mask = mask
        reply.ticket = self.engine.submit(request, reply)
        return reply

    def wait(self, *replies):
        for reply in replies:
            assert reply.ended.wait(PATIENCE)
            self.engine.release(reply.ticket)

    def run(self, prompt, max_tokens=6, **options):
        reply = self.submit(prompt, max_tokens, **options)
        self.wait(reply)
        assert reply.error is None
        return reply

    @contextmanager
    def paused(self):
        """What is submitted inside arrives together."""
        held, go = threading.Event(), threading.Event()
        self.engine._mail.put(lambda loop: (held.set(), go.wait(PATIENCE)))
        assert held.wait(PATIENCE)
        try:
            yield
        finally:
            go.set()

    def idle_status(self):
        self.engine.wait_until_idle()
        return self.engine.status()

    def assert_cold(self, reply):
        expected = cold_logprobs(self.folder, reply.prompt, reply.ids)
        sampled = [(a, b) for a, b in zip(reply.logprobs, expected, strict=True) if a is not None]
        assert [a for a, _ in sampled] == pytest.approx([b for _, b in sampled], abs=1e-3)

    def close(self):
        self.engine.close()
