"""Short and misspelled names of models. Importing this does not load MLX."""

import difflib
from collections.abc import Callable, Iterable


def matching_names(name: str, known: Iterable[str]) -> list[str]:
    """The full names that `name` can mean. It may drop the owner, the revision and the case."""
    names = list(known)
    if name in names:
        return [name]
    spellings: list[Callable[[str], str]] = [
        lambda full: full,
        _short,
        lambda full: full.partition("@")[0],
        lambda full: _short(full).partition("@")[0],
    ]
    for spell in spellings:
        if matches := [full for full in names if spell(full).lower() == name.lower()]:
            return matches
    return []


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to end an error with, or nothing if no known name is similar."""
    typed = _short(name).lower()[:200]
    scores = {}
    for full in known:
        short = _short(full).lower()
        score = difflib.SequenceMatcher(None, typed, short).ratio()
        score += len(typed) > 2 and typed in short
        if full != name and score > 0.75:
            scores[full] = score
    best = sorted(scores, key=scores.__getitem__, reverse=True)[:3]
    return f". Did you mean {' or '.join(best)}?" if best else ""


def _short(name: str) -> str:
    repository, at, revision = name.partition("@")
    return repository.rpartition("/")[2] + at + revision
