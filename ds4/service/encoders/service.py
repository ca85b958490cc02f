"""One loaded embedding model or reranker: texts in, vectors or scores out."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ds4.cancellation import check_cancelled
from ds4.engine.encoders.engine import EncoderEngine, EncoderProfile
from ds4.errors import ModelError, RequestError
from ds4.model.architectures.classes import encoder_classes
from ds4.model.architectures.encoders import bert
from ds4.model.architectures.encoders.network import is_classifier
from ds4.model.encoder import EncoderInput, Vectors
from ds4.model.library.local_model import Kind
from ds4.model.loading import explained
from ds4.model.source.kind import is_named_qwen3
from ds4.model.source.recipe import Recipe, read_recipe
from ds4.model.source.source import ModelSource
from ds4.model.source.tokenizer import load_encoder_tokenizer
from ds4.service.encoders.inputs import QWEN3_RERANKER_PROMPT, InputTokenizer, pair_prompt
from ds4.settings import Settings

log = logging.getLogger(__name__)

CHARACTERS_PER_TOKEN = 32
"""A text with more than this for each token of the model's limit is too long, and is not read."""
_TOKENIZED_AT_ONCE = 64
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
"""The input types that every model takes, with the names that files give their prompts."""

_Tokenize = Callable[[Sequence[str], int], list[tuple[EncoderInput, int]]]


@dataclass(frozen=True, kw_only=True)
class EncoderInfo(EncoderProfile):
    name: str
    kind: Kind
    architecture: str
    created: int


@dataclass(frozen=True)
class Encoded:
    values: Vectors
    """A vector or a score for each input, in their order."""
    tokens: int
    truncated: list[int]
    """The indices of the inputs that were cut."""


class EncoderService:
    """Its methods block, and threads may call them at once. They raise RequestError."""

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        """Loads the model, on a thread of its own."""
        self.name = source.name
        log.info("Loading %s", source.name)
        encoder_classes(source.config)  # An unknown architecture is the first thing to report.
        inner = load_encoder_tokenizer(source)
        with explained(source):
            recipe = self._recipe = _with_answers(
                read_recipe(source, settings.pooling), source, inner
            )
            self._pair_prompt = _find_pair_prompt(recipe, source, inner)
            self._tokenizer = InputTokenizer(inner, recipe.lowercase)
            self._vocabulary: int = source.config["vocab_size"]
        self._engine = EncoderEngine(source, recipe, settings)
        self.info = EncoderInfo(
            **vars(self._engine.profile),
            name=source.name,
            kind=recipe.kind,
            architecture=source.config["model_type"],
            created=int(time.time()),
        )
        log.info(
            "Kind: %s, with %s pooling; inputs of up to %d tokens",
            *(recipe.kind, " and ".join(recipe.pooling), self.info.context),
        )

    def embed(
        self,
        inputs: Sequence[str] | Sequence[Sequence[int]],
        *,
        input_type: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        normalize: bool = False,
    ) -> Encoded:
        """Token ids run as they are. `normalize` gives unit vectors even if the model does not."""
        self._require("embedding")
        if dimensions is not None and not (
            type(dimensions) is int and 1 <= dimensions <= self.info.dimensions
        ):
            raise RequestError(
                f"dimensions must be from 1 to {self.info.dimensions} for {self.name}", "dimensions"
            )
        prompt = self._prompt(input_type)
        if texts := [prompt + text for text in inputs if isinstance(text, str)]:
            ready = self._tokenize(texts, self._tokenizer.texts, truncate, "input")
            if not self._recipe.pools_prompt:
                unpooled = self._tokenizer.prompt_length(prompt)
                ready = [replace(own, unpooled=unpooled) for own in ready]
        else:
            ready = [self._from_ids(ids, index, truncate) for index, ids in enumerate(inputs)]
        encoded = self._run(ready)
        vectors = encoded.values[:, :dimensions]
        if normalize or self._recipe.normalize:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        return replace(encoded, values=vectors)

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> Encoded:
        """A higher score is a better match. Only documents are ever cut."""
        self._require("reranker")
        tokenize: _Tokenize = partial(self._tokenizer.pairs, self._recipe.default_prompt + query)
        if self._pair_prompt:
            tokenize = partial(self._tokenizer.prompted_pairs, self._pair_prompt, query)
        limit = self.info.context
        if len(query) > limit * CHARACTERS_PER_TOKEN or tokenize([""], limit)[0][1] >= limit:
            raise RequestError(f"query leaves a document none of the {limit} tokens", "query")
        encoded = self._run(self._tokenize(documents, tokenize, truncate, "documents"))
        scores = encoded.values[:, 0]
        if self._recipe.sigmoid:
            scores = np.exp(-np.logaddexp(0, -scores))
        return replace(encoded, values=scores)

    def close(self) -> None:
        self._engine.close()

    def _require(self, kind: Kind) -> None:
        if self.info.kind != kind:
            does = "reranks" if kind == "embedding" else "makes embeddings"
            raise RequestError(f"{self.name} only {does}", "model")

    def _prompt(self, input_type: str | None) -> str:
        prompts = self._recipe.prompts
        if input_type is None:
            return self._recipe.default_prompt
        if input_type not in (known := {**_PROMPT_NAMES, **prompts}):
            raise RequestError(f"input_type must be one of {', '.join(known)}", "input_type")
        names = _PROMPT_NAMES.get(input_type, (input_type,))
        found = (prompts[name] for name in names if name in prompts)
        return next(found, self._recipe.default_prompt)

    def _tokenize(
        self, texts: Sequence[str], tokenize: _Tokenize, truncate: bool, field: str
    ) -> list[EncoderInput]:
        limit, ready = self.info.context, list[EncoderInput]()
        characters = limit * CHARACTERS_PER_TOKEN
        for start in range(0, len(texts), _TOKENIZED_AT_ONCE):
            check_cancelled()
            part = texts[start : start + _TOKENIZED_AT_ONCE]
            results = tokenize([text[:characters] for text in part], limit)
            for text, (own, length) in zip(part, results, strict=True):
                unread = len(text) > characters
                if len(own.tokens) > limit or (not truncate and (unread or length > limit)):
                    size = f"{len(text)} characters" if unread else f"{length} tokens"
                    raise self._too_long(field, len(ready), size)
                if not own.tokens:
                    raise RequestError(f"{field}[{len(ready)}] has no tokens", field)
                ready.append(replace(own, truncated=True) if unread or length > limit else own)
        return ready

    def _from_ids(self, ids: Any, index: int, truncate: bool) -> EncoderInput:
        if not ids or min(ids) < 0 or max(ids) >= self._vocabulary:
            raise RequestError(
                f"input[{index}] must have token ids of {self.name}, from 0 to "
                f"{self._vocabulary - 1}. If the client made them with another tokenizer, have it "
                "send text (in LangChain, check_embedding_ctx_length=False)",
                "input",
            )
        limit = self.info.context
        if len(ids) > limit and not truncate:
            raise self._too_long("input", index, f"{len(ids)} tokens")
        return EncoderInput(ids[:limit], truncated=len(ids) > limit)

    def _too_long(self, field: str, index: int, size: str) -> RequestError:
        return RequestError(
            f"{field}[{index}] is too long: it comes to {size}, and {self.name} reads at most "
            f"{self.info.context} tokens; split it, or set truncate to true",
            field,
        )

    def _run(self, inputs: Sequence[EncoderInput]) -> Encoded:
        truncated = [index for index, own in enumerate(inputs) if own.truncated]
        if truncated:
            log.warning(
                "Cut %d of %d inputs to the %d tokens that %s reads",
                *(len(truncated), len(inputs), self.info.context, self.name),
            )
        return Encoded(self._engine.run(inputs), sum(len(own.tokens) for own in inputs), truncated)


def _with_answers(recipe: Recipe, source: ModelSource, inner: Any) -> Recipe:
    """Qwen3-Reranker's first release does not say in its files that it answers yes or no."""
    if recipe.kind != "reranker" or recipe.answers or is_classifier(source.config):
        return recipe
    yes, no = map(inner.backend_tokenizer.token_to_id, ("yes", "no"))
    if yes is None or no is None:
        raise ModelError(f"{source.name} has no tokens for yes and no, so it cannot rerank")
    return replace(recipe, answers=(yes, no))


def _find_pair_prompt(recipe: Recipe, source: ModelSource, inner: Any) -> str | None:
    """The prompt around a query and a document, for a reranker that is a language model."""
    if recipe.kind != "reranker" or source.config["model_type"] in bert.MODEL_TYPES:
        return None
    if prompt := pair_prompt(inner, recipe):
        return prompt
    if is_named_qwen3(source, "reranker"):
        return QWEN3_RERANKER_PROMPT
    raise ModelError(
        f"{source.name} has no chat template with the roles query and document, "
        "so it is not known what prompt it reranks with"
    )
