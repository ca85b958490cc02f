"""From --spec-type and --draft-model to drafters."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from ds4.errors import ModelError
from ds4.model.architectures.heads.loading import attach_dflash, attach_mtp
from ds4.model.forward.runner import Runner
from ds4.model.memory import memory_budget
from ds4.model.prepare import prepare_model
from ds4.model.source.config import head_kind
from ds4.model.source.find import find_for
from ds4.model.source.source import ModelSource
from ds4.model.source.tokenizer import load_tokenizer
from ds4.settings import Settings
from ds4.speculate.dflash import DFlashDrafter
from ds4.speculate.draft_model import DraftModel
from ds4.speculate.drafter import Drafter
from ds4.speculate.lookup import ngrams
from ds4.speculate.lookup.copier import Copier
from ds4.speculate.lookup.ngrams import Lookup
from ds4.speculate.lookup.pool import NgramPool
from ds4.speculate.mtp import MtpDrafter

log = logging.getLogger(__name__)


def load_drafters(target: ModelSource, runner: Runner, settings: Settings) -> list[Drafter]:
    drafters = list(_drafters(target, runner, settings))
    log.info("Speculation: %s", ", ".join(drafter.name for drafter in drafters) or "none")
    return drafters


def _drafters(target: ModelSource, runner: Runner, settings: Settings) -> Iterator[Drafter]:
    options = settings.speculation
    for kind in options.types:
        match kind:
            case "auto":
                yield Copier()
                if options.draft_model is not None:
                    yield _recognised(target, runner, settings)
            case "ngram-simple":
                yield Lookup(kind, ngrams.latest, options.ngram_simple)
            case "ngram-map-k":
                yield Lookup(kind, ngrams.repeated_value, options.ngram_map_k)
            case "ngram-map-k4v":
                yield Lookup(kind, ngrams.dominant_value, options.ngram_map_k4v)
            case "ngram-mod":
                yield NgramPool(options.ngram_mod)
            case "draft-model":
                yield _draft_model(target, runner, settings)
            case "draft-mtp":
                yield MtpDrafter(attach_mtp(_head_source(target, settings), runner), runner.ops)
            case "draft-dflash":
                head = attach_dflash(_head_source(target, settings), runner)
                yield DFlashDrafter(head, runner.ops)


def _head_source(target: ModelSource, settings: Settings) -> ModelSource:
    name = settings.speculation.draft_model
    return target if name is None else find_for(settings, name, or_head=True)


def _recognised(target: ModelSource, runner: Runner, settings: Settings) -> Drafter:
    source = _head_source(target, settings)
    match head_kind(source.config):
        case "mtp":
            return MtpDrafter(attach_mtp(source, runner), runner.ops)
        case "dflash":
            return DFlashDrafter(attach_dflash(source, runner), runner.ops)
        case None:
            return _draft_model(target, runner, settings)


def _draft_model(target: ModelSource, runner: Runner, settings: Settings) -> DraftModel:
    name, budget = settings.speculation.draft_model, memory_budget(settings)
    source = find_for(settings, name, budget_bytes=budget)
    _check_vocabulary(target, source, runner.vocabulary)
    model = prepare_model(source, replace(settings, kv_bits=None, adapter=None), ops=runner.ops)
    return DraftModel(model.runner, model.weight_bytes, source.context, runner.vocabulary)


def _check_vocabulary(target: ModelSource, draft: ModelSource, size: int) -> None:
    ours, theirs = load_tokenizer(target), load_tokenizer(draft)
    for token in range(size):
        if ours.token_bytes(token) != theirs.token_bytes(token):
            raise ModelError(
                f"{draft.name} cannot draft for {target.name}: their vocabularies differ (token "
                f"{token} is {theirs.decode([token])!r} and {ours.decode([token])!r})"
            )
