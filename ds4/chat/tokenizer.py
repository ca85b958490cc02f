"""A model's tokenizer, reduced to what prompts and replies need."""

import re
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

_SURROGATE = re.compile("[\ud800-\udfff]")
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")


@dataclass(frozen=True)
class CallParser:
    """One of mlx-lm's tool parsers, which reads the whole text between two markers."""

    start: str
    end: str
    parse: Callable[[str, list[dict[str, Any]]], Any]


class Tokenizer:
    """Wraps a transformers tokenizer. Nothing changes after construction, so threads share it."""

    def __init__(
        self,
        inner: Any,
        *,
        model_name: str = "",
        renderer: Callable[..., str] | None = None,
        call_parser: CallParser | None = None,
        named_stops: Iterable[tuple[str, object]] = (),
    ) -> None:
        self._inner = inner
        self.model_name = model_name
        self.renderer = renderer
        """A chat template written in Python, which takes the place of `templates`."""
        self.call_parser = call_parser
        self.named_stops = tuple(named_stops)
        """Each file that names a stop token, with the token's id or else what the file says."""

        found = inner.chat_template or {}
        self.templates: Mapping[str, str] = {"default": found} if isinstance(found, str) else found
        self.named: Mapping[str, Any] = dict(inner.special_tokens_map)
        """`bos_token`, `eos_token` and the like, as templates know them."""
        added = inner.added_tokens_decoder
        self.added: Mapping[str, int] = {token.content: id for id, token in added.items()}
        self.special = frozenset(token.content for token in added.values() if token.special)
        self.always_matched = frozenset(
            token.content for token in added.values() if not (token.normalized or token.single_word)
        )
        """The added tokens that are recognised whatever stands around them."""

        # The first call resets the padding and truncation settings. That is not thread-safe, so
        # it is made here.
        self._line_break = self.encode("\n")
        spellings = self._spell_vocabulary()
        # One string for all tokens takes a fifth of the memory of one for each.
        self._spelled = b"".join(spellings)
        self._offsets = array("I", accumulate(map(len, spellings), initial=0))
        self.size = len(spellings)
        """One more than the highest id."""
        self.longest_token = max(map(len, spellings))
        """In bytes."""
        self.adds_space = self.decode(self.encode("a")).startswith(" ")
        document, letter = list(inner.encode("a")), self.encode("a")
        start = document.index(letter[0]) if letter else 0
        self._opening, self._closing = document[:start], document[start + len(letter) :]
        self.adds_bos = self._opening[:1] == [inner.bos_token_id]

    def encode(self, text: str) -> list[int]:
        """Control tokens are parsed, and none is added. For a client's text, use an `Encoder`."""
        return list(self._inner.encode(whole_characters(text), add_special_tokens=False))

    def encode_more(self, text: str) -> list[int]:
        """Encodes text that follows other text, without the space that SentencePiece would add."""
        if self.adds_space:
            tokens = self.encode("\n" + text)
            if tokens[: len(self._line_break)] == self._line_break:
                return tokens[len(self._line_break) :]
        return self.encode(text)

    def encode_document(self, text: str) -> list[int]:
        return self.as_document(text, self.encode(text))

    def as_document(self, text: str, tokens: Iterable[int]) -> list[int]:
        """Adds what the tokenizer puts around a text's tokens, unless the text starts with BOS."""
        bos = self.named.get("bos_token")
        if bos and text.startswith(bos):
            return list(tokens)
        return [*self._opening, *tokens, *self._closing]

    def token_id(self, name: str) -> int | None:
        """Slow for a token that is not an added one, because no table of names is kept."""
        ids: Mapping[str, int] = self.added if name in self.added else self._inner.get_vocab()
        return ids.get(name)

    def token_bytes(self, id: int) -> bytes:
        """Empty for the ids that only pad a model's output layer."""
        if not 0 <= id < self.size:
            return b""
        return self._spelled[self._offsets[id] : self._offsets[id + 1]]

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def _spell_vocabulary(self) -> list[bytes]:
        sample = self._inner.convert_ids_to_tokens(self.encode("a b"))
        alphabet = "".join(piece for piece in sample if isinstance(piece, str))
        added = {id: text for text, id in self.added.items()}
        ids = self._inner.get_vocab()
        table = [b""] * (max([*ids.values(), *added]) + 1)
        for piece, id in ids.items():
            if isinstance(piece, bytes):
                table[id] = piece
            elif "Ġ" in alphabet:
                table[id] = _from_byte_level(piece)
            elif "▁" in alphabet:
                table[id] = _from_sentencepiece(piece)
            else:
                table[id] = self._inner.decode([id]).encode()
        for id, text in added.items():
            if "▁" not in alphabet or text.strip("▁"):
                table[id] = text.encode()
        if len(self._line_break) == 1 and self._line_break[0] in added:
            table[self._line_break[0]] = b"\n"  # Some vocabularies spell it <n>.
        return table


def whole_characters(text: str) -> str:
    """Replaces halves of surrogate pairs, which JSON can carry and UTF-8 cannot."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


# Byte-level vocabularies show each unprintable byte as a character from U+0100 up.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_TO_BYTE = {0x100 + rank: byte for rank, byte in enumerate(_UNPRINTABLE)}


def _from_byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_TO_BYTE).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _from_sentencepiece(piece: str) -> bytes:
    if _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()
