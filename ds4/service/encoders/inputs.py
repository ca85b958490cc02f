"""Turns texts, and pairs of a query and a document, into an encoder's tokens."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

from tokenizers import Encoding, Tokenizer, normalizers

from ds4.chat.tokenizer import whole_characters
from ds4.errors import ModelError
from ds4.model.encoder import EncoderInput
from ds4.model.source.recipe import Recipe

_QUERY, _DOCUMENT = "\ufdd0query\ufdd1", "\ufdd0document\ufdd1"

QWEN3_RERANKER_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    f"answer the query\n<Query>: {_QUERY}\n<Document>: {_DOCUMENT}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
"""What the model was trained on. Its first release has this only in its model card."""


class InputTokenizer:
    """Its methods cut an input to `limit` tokens, and also return the length before the cut.

    A control token that a text spells is read as text. Threads may share this object.
    """

    def __init__(self, inner: Any, lowercase: bool) -> None:
        """Takes a transformers tokenizer, and changes its backend."""
        self._backend: Tokenizer = inner.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True
        if lowercase:
            steps = filter(None, [normalizers.Lowercase(), self._backend.normalizer])
            self._backend.normalizer = normalizers.Sequence(list(steps))
        self._has_types = "token_type_ids" in inner.model_input_names
        added = self._backend.get_added_tokens_decoder()
        self._control = {token.content: id for id, token in added.items() if token.special}

    def texts(self, texts: Sequence[str], limit: int) -> list[tuple[EncoderInput, int]]:
        return [self._finish(encoding, None, limit) for encoding in self._encode(texts)]

    def pairs(
        self, query: str, documents: Sequence[str], limit: int
    ) -> list[tuple[EncoderInput, int]]:
        """Only the document is cut, so a long query leaves an input above the limit."""
        first, *seconds = self._encode([query, *documents])
        return [self._finish(second, first, limit) for second in seconds]

    def prompted_pairs(
        self, prompt: str, query: str, documents: Sequence[str], limit: int
    ) -> list[tuple[EncoderInput, int]]:
        """Like `pairs`, for a language model. `prompt` is from `pair_prompt`."""
        controls = "|".join(map(re.escape, self._control)) or "(?!)"
        pieces = re.split(f"({controls})", prompt)
        at = next(index for index, piece in enumerate(pieces) if _DOCUMENT in piece)
        query = whole_characters(query)
        head, tail = self._fill(pieces[:at], query), self._fill(pieces[at + 1 :], query)
        before, after = (text.replace(_QUERY, query) for text in pieces[at].split(_DOCUMENT))
        texts = [before + whole_characters(document) + after for document in documents]
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        results = []
        for text, encoding in zip(texts, encodings, strict=True):
            ids, starts = encoding.ids, [start for start, _ in encoding.offsets]
            length = len(head) + len(ids) + len(tail)
            first, end = (
                sum(start < edge for start in starts)
                for edge in (len(before), len(text) - len(after))
            )
            if 0 < length - limit < end - first:
                del ids[end - (length - limit) : end]
            results.append((EncoderInput([*head, *ids, *tail]), length))
        return results

    def prompt_length(self, prompt: str) -> int:
        """How many tokens the prompt takes at the start of an input, with any that opens it."""
        encoding = self._backend.encode(prompt)
        return len(encoding) - encoding.special_tokens_mask[-1] if prompt and encoding else 0

    def _encode(self, texts: Sequence[str]) -> list[Encoding]:
        clean = [whole_characters(text) for text in texts]
        return list(self._backend.encode_batch_fast(clean, add_special_tokens=False))

    def _finish(
        self, last: Encoding, first: Encoding | None, limit: int
    ) -> tuple[EncoderInput, int]:
        pair = (last, None) if first is None else (first, last)
        whole = self._backend.post_process(*pair)
        ids, types = whole.ids, whole.type_ids
        if 0 < (excess := len(whole) - limit) < len(last):
            end = len(whole) - whole.special_tokens_mask[::-1].index(0)
            del ids[end - excess : end], types[end - excess : end]
        return EncoderInput(ids, types if self._has_types else None), len(whole)

    def _fill(self, pieces: Sequence[str], query: str) -> list[int]:
        return list(
            chain.from_iterable(
                [self._control[piece]]
                if piece in self._control
                else self._encode([piece.replace(_QUERY, query)])[0].ids
                for piece in pieces
            )
        )


def pair_prompt(inner: Any, recipe: Recipe) -> str | None:
    """What the chat template makes of a query and a document. None if it has no such roles."""
    if not inner.chat_template:
        return None
    turns = {"system": recipe.default_prompt, "query": _QUERY, "document": _DOCUMENT}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text]
    try:
        prompt: str = inner.apply_chat_template(messages, tokenize=False, **recipe.template_options)
    except Exception as error:  # A template can raise anything.
        raise ModelError(
            f"the chat template cannot render a query and a document: {error}"
        ) from error
    return prompt if _QUERY in prompt and prompt.count(_DOCUMENT) == 1 else None
