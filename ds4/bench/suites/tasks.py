"""Unique requests whose answers repeat their prompts to different degrees."""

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


def story() -> str:
    return f"{prose.passage(0)} {prose.story_request()}"


def _code() -> str:
    functions = []
    for pattern, verb in zip(random.sample(_FUNCTIONS, 4), random.sample(_VERBS, 4), strict=True):
        a, b = random.sample(_NAMES, 2)
        n, m = random.sample(range(2, 100), 2)
        functions.append(pattern.format(verb=verb, a=a, b=b, n=n, m=m))
    return "\n\n".join(functions)


def code_edit() -> str:
    return (
        f"{prose.passage(0)} Here is a Python file.\n\n```python\n{_code()}\n```\n\n"
        "Rewrite the whole file with the variable `total` renamed to `result`."
    )


def numbered_edit() -> str:
    """The file comes as a coding agent reads it, and is to be written back without the numbers."""
    listing = "\n".join(f"{n}\t{line}" for n, line in enumerate(_code().splitlines(), 1))
    return (
        f"{prose.passage(0)} Here is a Python file.\n\n```python\n{listing}\n```\n\n"
        "Rewrite the whole file without line numbers, and with the variable `total` renamed to "
        "`result`."
    )


def summary() -> str:
    return f"{prose.passage(1200)}\n\nSum up these notes in one paragraph."
