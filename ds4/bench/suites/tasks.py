"""Unique requests whose answers repeat their prompts to different degrees."""

import itertools
import random

from ds4.bench import prose

_NAMES = (
    "amount", "balance", "count", "depth", "height", "length", "level", "limit", "margin",
    "offset", "price", "radius", "score", "size", "speed", "weight", "width", "volume",
)  # fmt: skip
_VERBS = ("adjust", "check", "compute", "convert", "estimate", "merge", "scale", "update")
_FUNCTIONS = (
    "def {verb}_{a}({a}, {b}):\n    if {a} > {n}:\n        return {a} - {b}\n    return {a} * {m}",
    "def {verb}_{a}(items):\n    total = {n}\n    for item in items:\n"
    "        total += item.{a} * item.{b}\n    return total / {m}",
    "def {verb}_{a}({b}):\n    {a} = max({b}, {n})\n    print('{a}:', {a})\n    return {a} + {m}",
    "def {verb}_{a}(record):\n    {b} = record.get('{b}', {n})\n    return round({b} / {m}, 2)",
)


def story(seed: int | None = None) -> str:
    return f"{prose.passage(0, seed)} {prose.story_request(seed)}"


def code(functions: int, seed: int | None = None) -> str:
    """A Python file of that many short functions."""
    chance = random.Random(seed)
    patterns = itertools.cycle(chance.sample(_FUNCTIONS, len(_FUNCTIONS)))
    verbs = itertools.cycle(chance.sample(_VERBS, len(_VERBS)))
    written = []
    for _ in range(functions):
        a, b = chance.sample(_NAMES, 2)
        n, m = chance.sample(range(2, 100), 2)
        written.append(next(patterns).format(verb=next(verbs), a=a, b=b, n=n, m=m))
    return "\n\n".join(written)


def numbered(text: str) -> str:
    """A file as a coding agent reads it."""
    return "\n".join(f"{n}\t{line}" for n, line in enumerate(text.splitlines(), 1))


def code_edit(seed: int | None = None) -> str:
    return (
        f"{prose.passage(0, seed)} Here is a Python file.\n\n```python\n{code(4, seed)}\n```"
        "\n\nRewrite the whole file with the variable `total` renamed to `result`."
    )


def numbered_edit(seed: int | None = None) -> str:
    """The file comes as a coding agent reads it, and is to be written back without the numbers."""
    listing = numbered(code(4, seed))
    return (
        f"{prose.passage(0, seed)} Here is a Python file.\n\n```python\n{listing}\n```\n\n"
        "Rewrite the whole file without line numbers, and with the variable `total` renamed to "
        "`result`."
    )


def summary(seed: int | None = None) -> str:
    return f"{prose.passage(1200, seed)}\n\nSum up these notes in one paragraph."
