"""Finds the places where a text can be cut without changing its tokens.

There are two kinds. One is right after a control token, because a tokenizer splits its input at
added tokens before it does anything else. The other is between a letter and a separator such as
a space, if no token of the vocabulary spans the two.

A tokenizer treats the start of its input specially, for example by adding a space. So the piece
after a cut is tokenized behind a lead, whose tokens are then dropped: the control token, or a
letter.
"""

import re
from collections.abc import Iterable, Iterator

from ds4.chat.tokenizer import Tokenizer

_LETTERS = "A-Za-zΑ-Ρα-ωА-яぁ-ゖァ-ヺ一-龥가-힣"
_SEPARATORS = " \n，。"
_LETTER_LEAD = "a"
_SAMPLE = "One two\nthree  four\n\n 五，六。seven 8"


class Cuts:
    def __init__(
        self,
        tokenizer: Tokenizer,
        controls: Iterable[str],
        *,
        least_characters: int = 64,
        usual_characters: int = 2048,
    ) -> None:
        """`controls` are the added tokens after which a cut is wanted, if it is safe.

        A piece ends at the first control token past `least_characters`, or at the first cut of
        either kind past `usual_characters`.
        """
        self._tokenizer = tokenizer
        self._least, self._usual = least_characters, usual_characters
        self._lead_tokens = {_LETTER_LEAD: len(tokenizer.encode(_LETTER_LEAD))}
        safe = []
        for control in _unmistakable(tokenizer, controls):
            self._lead_tokens[control] = len(tokenizer.encode(control))
            if self._holds(f"{_SAMPLE} {control}", control, f" {_SAMPLE}{control}x"):
                safe.append(re.escape(control))
        after_control = "|".join(safe) or "(?!)"
        self._after_control = re.compile(after_control)
        self._anywhere = re.compile(f"{after_control}|{self._after_letter()}")

    def pieces(self, text: str, start: int, end: int, lead: str) -> Iterator[tuple[int, int, str]]:
        """Yields the start, end and lead of each piece of `text[start:end]`.

        `lead` is the first piece's. Appending to a text changes only its last piece.
        """
        while start < end:
            far = min(start + self._usual, end)
            cut = self._after_control.search(text, start + self._least, far)
            cut = cut or self._anywhere.search(text, far, end)
            if cut is None:
                yield start, end, lead
                return
            yield start, cut.end(), lead
            start, lead = cut.end(), cut[0] or _LETTER_LEAD

    def encode_after(self, lead: str, piece: str) -> list[int]:
        """The tokens of a piece that follows a cut."""
        return self._tokenizer.encode(lead + piece)[self._lead_tokens[lead] :]

    def _after_letter(self) -> str:
        """A pattern that matches the empty string at each safe place after a letter."""
        tokenizer = self._tokenizer
        spellings = map(tokenizer.token_bytes, range(tokenizer.size))
        vocabulary = b"\0".join(spellings).decode(errors="replace")
        spanned = set(re.findall(f"[{_SEPARATORS}](?<=[{_LETTERS}].)", vocabulary, re.DOTALL))
        separators = "".join(
            separator
            for separator in _SEPARATORS
            if separator not in spanned
            # A normalizer may turn a separator into a character that tokens do span.
            and tokenizer.decode(tokenizer.encode(f"a{separator}a")).endswith(f"a{separator}a")
            and self._holds(f"{_SAMPLE} word", _LETTER_LEAD, separator + _SAMPLE)
        )
        if not separators:
            return "(?!)"
        # The text after an added token is tokenized afresh, which a letter as lead would miss.
        endings = "".join({text[-1] for text in tokenizer.added if text[-1:].isalpha()})
        return f"(?=[{separators}])(?<=[{_LETTERS}])(?<![\0{endings}{endings.swapcase()}])"

    def _holds(self, left: str, lead: str, right: str) -> bool:
        """Tries one cut, since a tokenizer in a model's own code may follow no rule."""
        encode = self._tokenizer.encode
        return encode(left) + self.encode_after(lead, right) == encode(left + right)


def _unmistakable(tokenizer: Tokenizer, controls: Iterable[str]) -> Iterator[str]:
    """The controls that become their token wherever they are spelled.

    That leaves out those that can overlap an added token, which might be matched instead.
    """
    added = "\0" + "\0".join(tokenizer.added) + "\0"
    for control in sorted(set(controls) & tokenizer.always_matched):
        overlaps = (
            f"{control[:size]}\0" in added or f"\0{control[size:]}" in added
            for size in range(1, len(control))
        )
        if added.count(control) == 1 and not any(overlaps):
            yield control
