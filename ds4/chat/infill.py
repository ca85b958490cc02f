"""Writes the prompt that has a code model fill in the middle of a file."""

from dataclasses import dataclass

from ds4.chat.conversation import Infill
from ds4.chat.encoding.literals import literal
from ds4.chat.prompt.escaping import Escaper
from ds4.chat.tokenizer import Tokenizer


@dataclass(frozen=True)
class _Markers:
    prefix: str
    suffix: str
    middle: str | None
    """None if the suffix comes first, and the reply goes on from the prefix."""
    spaced: bool = False
    """The prefix was trained with the space that SentencePiece puts before a text."""


_FAMILIES = (
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    _Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    _Markers("▁<PRE>", "▁<SUF>", "▁<MID>", spaced=True),  # CodeLlama
    _Markers("<PRE>", "<SUF>", "<MID>", spaced=True),
    _Markers("[PREFIX]", "[SUFFIX]", None, spaced=True),  # Codestral
)
_FILE_SEPARATORS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_REPOSITORY_NAMES = ("<|repo_name|>", "<repo_name>")
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "<EOT>", "<|EOT|>")


class InfillFormat:
    def __init__(self, tokenizer: Tokenizer, escaper: Escaper, markers: _Markers) -> None:
        self._tokenizer, self._markers = tokenizer, markers
        own = (markers.prefix, markers.suffix, markers.middle or "")
        known = (*own, *_FILE_SEPARATORS, *_REPOSITORY_NAMES, *_ENDS)
        self._ids = {text: tokenizer.added[text] for text in known if text in tokenizer.added}
        self._escape = Escaper(tokenizer, [*escaper.spellings, *self._ids]).escape
        self.stop_ids = frozenset(self._ids.values())
        """A model ends the middle with one of these, or with its usual stop tokens."""
        self.first_id = self._ids[markers.prefix if markers.middle else markers.suffix]
        """The token between the other files and the one that is being edited."""

    def write(self, infill: Infill) -> str:
        """Returns escaped text. A marker that the user's code spells stays text."""
        markers, escape = self._markers, self._escape
        space = " " if markers.spaced and self._tokenizer.adds_space else ""
        prefix = self._first_of(markers.prefix) + escape(infill.prefix and space + infill.prefix)
        suffix = self._first_of(markers.suffix) + escape(infill.suffix)
        body = (
            prefix + suffix + self._first_of(markers.middle) if markers.middle else suffix + prefix
        )
        return self._other_files(infill) + body + escape(infill.middle)

    def _other_files(self, infill: Infill) -> str:
        if not infill.files:
            return ""
        separator = self._first_of(*_FILE_SEPARATORS)
        repository = self._first_of(*_REPOSITORY_NAMES)
        files = [self._escape(f"{name}\n{text.rstrip(chr(10))}\n") for name, text in infill.files]
        if not separator:
            return "".join(f"# {file}\n" for file in files)
        # Requests name neither the repository nor the edited file, but the format needs both.
        head = f"{repository}project\n" if repository else ""
        return head + "".join(separator + file for file in [*files, "current\n"])

    def _first_of(self, *spellings: str) -> str:
        """The first of these tokens that the model has, as a literal. Empty if it has none."""
        return next((literal([self._ids[text]]) for text in spellings if text in self._ids), "")


def find_infill_format(tokenizer: Tokenizer, escaper: Escaper) -> InfillFormat | None:
    """None if the vocabulary has no known family's markers."""
    for markers in _FAMILIES:
        needed = filter(None, (markers.prefix, markers.suffix, markers.middle))
        if all(text in tokenizer.added for text in needed):
            return InfillFormat(tokenizer, escaper, markers)
    return None
