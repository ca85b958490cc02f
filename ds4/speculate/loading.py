"""From --spec-type and --draft-model to drafters."""

import logging
from collections.abc import Iterator

from ds4.errors import ModelError
from ds4.model.architectures.heads.loading import attach_dflash, attach_mtp
from ds4.model.fit import memory_budget
from ds4.model.forward.runner import Runner
from ds4.model.install_kernels import install_kernels
from ds4.model.loading import load_model
from ds4.model.source.config import head_kind
from ds4.model.source.folder import ModelFolder, find_model
from ds4.model.source.tokenizer import load_tokenizer
from ds4.settings import Settings
from ds4.speculate import ngrams
from ds4.speculate.dflash import DFlashDrafter
from ds4.speculate.draft_model import DraftModel
from ds4.speculate.drafter import Drafter
from ds4.speculate.mtp import MtpDrafter
from ds4.speculate.ngrams import Lookup
from ds4.speculate.pool import NgramPool

log = logging.getLogger(__name__)


def load_drafters(target: ModelFolder, runner: Runner, settings: Settings) -> list[Drafter]:
    drafters = list(_drafters(target, runner, settings))
    log.info("Speculation: %s", ", ".join(drafter.name for drafter in drafters) or "none")
    return drafters


def _drafters(target: ModelFolder, runner: Runner, settings: Settings) -> Iterator[Drafter]:
    options = settings.speculation
    for kind in options.types:
        match kind:
            case "auto":
                yield Lookup("ngram", ngrams.longest_match, ngrams.LONGEST_MATCH)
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
                yield MtpDrafter(attach_mtp(_head_folder(target, settings), runner), runner.ops)
            case "draft-dflash":
                head = attach_dflash(_head_folder(target, settings), runner)
                yield DFlashDrafter(head, runner.ops)


def _head_folder(target: ModelFolder, settings: Settings) -> ModelFolder:
    name = settings.speculation.draft_model
    return target if name is None else find_model(name, settings.trust_remote_code, or_head=True)


def _recognised(target: ModelFolder, runner: Runner, settings: Settings) -> Drafter:
    folder = _head_folder(target, settings)
    match head_kind(folder.config):
        case "mtp":
            return MtpDrafter(attach_mtp(folder, runner), runner.ops)
        case "dflash":
            return DFlashDrafter(attach_dflash(folder, runner), runner.ops)
        case None:
            return _draft_model(target, runner, settings)


def _draft_model(target: ModelFolder, runner: Runner, settings: Settings) -> DraftModel:
    memory = memory_budget(settings)
    folder = find_model(settings.speculation.draft_model, settings.trust_remote_code, memory=memory)
    _check_vocabulary(target, folder, runner.vocabulary, settings.trust_remote_code)
    model = load_model(folder, settings.trust_remote_code, memory)
    install_kernels(model.module, runner.ops)
    own = Runner(model.module, runner.ops)
    return DraftModel(own, model.weight_bytes, folder.context, runner.vocabulary)


def _check_vocabulary(target: ModelFolder, draft: ModelFolder, size: int, trusted: bool) -> None:
    ours, theirs = (load_tokenizer(folder.path, trusted) for folder in (target, draft))
    for token in range(size):
        if ours.token_bytes(token) != theirs.token_bytes(token):
            raise ModelError(
                f"{draft.name} cannot draft for {target.name}: their vocabularies differ (token "
                f"{token} is {theirs.decode([token])!r} and {ours.decode([token])!r})"
            )
