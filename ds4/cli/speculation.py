"""The flags for speculation, under llama.cpp's names."""

import argparse
from dataclasses import fields, replace
from typing import Any, get_args

from ds4.cli.values import whole_number
from ds4.settings import SpecType, Speculation

_DEFAULTS = Speculation()
_NGRAM_DRAFTERS = ("ngram_simple", "ngram_map_k", "ngram_map_k4v", "ngram_mod")
_MEANINGS = {
    "size_n": "tokens to look up",
    "size_m": "tokens to draft",
    "min_hits": "earlier occurrences needed",
    "n_match": "tokens to look up",
    "n_min": "shortest draft",
    "n_max": "longest draft",
}


def add_speculation(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("speculation").add_argument
    add(
        "--spec-type",
        type=lambda text: tuple(dict.fromkeys(kind.strip() for kind in text.split(","))),
        default=_DEFAULTS.types,
        metavar="LIST",
        help=f"drafters to try in order: {', '.join(get_args(SpecType))} (default: auto)",
    )
    add("--draft-model", metavar="MODEL", help="a smaller model, an MTP head or a DFlash drafter")
    add(
        "--tree-budget",
        type=whole_number(0),
        default=_DEFAULTS.tree_budget,
        metavar="N",
        help="nodes in a model's draft tree (default: 0, which drafts chains)",
    )
    for drafter in _NGRAM_DRAFTERS:
        sizes = getattr(_DEFAULTS, drafter)
        for size in fields(sizes):
            add(
                f"--spec-{drafter}-{size.name}".replace("_", "-"),
                type=whole_number(0 if size.name == "n_min" else 1, 1024),
                default=getattr(sizes, size.name),
                metavar="N",
                help=f"{_MEANINGS[size.name]} (default: %(default)s)",
            )


def read_speculation(arguments: argparse.Namespace) -> Speculation:
    ngrams: dict[str, Any] = {}
    for drafter in _NGRAM_DRAFTERS:
        sizes = getattr(_DEFAULTS, drafter)
        given = {f.name: getattr(arguments, f"spec_{drafter}_{f.name}") for f in fields(sizes)}
        ngrams[drafter] = replace(sizes, **given)
    return Speculation(
        types=arguments.spec_type,
        draft_model=arguments.draft_model,
        tree_budget=arguments.tree_budget,
        **ngrams,
    )
