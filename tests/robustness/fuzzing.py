"""Hypothesis settings that repeat. DS4_FUZZ=N runs N times as many examples, on the seed N."""

import os

from hypothesis import HealthCheck, Phase, seed, settings

_SCALE = int(os.environ.get("DS4_FUZZ", "1"))


def examples(count):
    chosen = settings(
        max_examples=count * _SCALE,
        deadline=None,
        database=None,
        # Examples are small as they are, and shrinking one takes minutes.
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(_SCALE)(chosen(test))
