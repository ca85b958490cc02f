"""Chooses the tensors that a quantized copy keeps wide."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

WIDE_BITS = 8
_LEAST_GAIN = 1.3
"""A group's share of the divergence, over its share of the weights. A group at 1 would gain no
more, byte for byte, than widening the whole model."""
_MOST_EXTRA_BITS = 1
"""For each weight, on average."""
_IN_LAYER = re.compile(r".*?\.(\d+)\.(.+)")


@dataclass(frozen=True)
class Trial:
    name: str
    paths: frozenset[str]
    weight_share: float
    divergence_share: float
    """How much of the plain copy's divergence goes when this group alone is exact."""
    widened: bool


def choose_wide(
    sizes: Mapping[str, int], bits: int, share_removed: Callable[[str, Collection[str]], float]
) -> list[Trial]:
    """Takes each module's number of weights, by path. Returns the groups tried, the best first."""
    total = sum(sizes.values())

    def weight_share(paths: Collection[str]) -> float:
        return sum(sizes[path] for path in paths) / total

    def fits(paths: Collection[str]) -> bool:
        return weight_share(paths) * (WIDE_BITS - bits) <= _MOST_EXTRA_BITS

    groups = {name: paths for name, paths in _groups(sizes).items() if fits(paths)}
    removed = {name: share_removed(name, paths) for name, paths in groups.items()}
    gains = {name: removed[name] / weight_share(paths) for name, paths in groups.items()}
    trials, wide = [], set[str]()
    for name in sorted(groups, key=gains.__getitem__, reverse=True):
        paths = groups[name]
        if widened := gains[name] >= _LEAST_GAIN and fits(wide | paths):
            wide |= paths
        trials.append(Trial(name, frozenset(paths), weight_share(paths), removed[name], widened))
    return trials


def _groups(paths: Collection[str]) -> dict[str, set[str]]:
    """Each kind of matrix in all layers, each one outside them, and the first and last layers."""
    groups: dict[str, set[str]] = defaultdict(set)
    depths = {}
    for path in paths:
        if place := _IN_LAYER.fullmatch(path):
            depths[path] = int(place[1])
        groups[place[2] if place else path].add(path)
    layers = max(depths.values(), default=0) + 1
    edge = layers // 10
    for path, depth in depths.items():
        if not edge <= depth < layers - edge:
            groups[f"the {'first' if depth < edge else 'last'} tenth of the layers"].add(path)
    return groups
