"""The tokenizer of a tiny model: ids 0-255 are the bytes, then come pieces, then added tokens."""

from collections.abc import Iterable

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.templates import Template

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_LEVEL = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}


def build_tokenizer(pieces: Iterable[bytes], template: Template) -> Tokenizer:
    special = [*template.special, template.end, *filter(None, [template.bos])]
    added = {text.encode() for text in (*special, *template.markers)}
    words = sorted({piece for piece in pieces if len(piece) > 1} - added)
    entries = [bytes([byte]) for byte in range(256)] + words
    vocabulary = {_spelling(entry): index for index, entry in enumerate(entries)}

    # Pieces are ordinary tokens, not added ones, which a server may refuse to find in users' text.
    # Without merges, a piece is found only where the pre-tokenizer has cut it out whole.
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    if words:
        longest_first = sorted(map(_spelling, words), key=len, reverse=True)
        pattern = "|".join("".join(f"\\x{{{ord(c):x}}}" for c in word) for word in longest_first)
        steps.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in template.markers])
    if template.bos:
        bos = (template.bos, tokenizer.token_to_id(template.bos))
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[template.bos, "$A"], special_tokens=[bos]
        )
    return tokenizer


def piece_id(tokenizer: Tokenizer, piece: bytes) -> int:
    for index, token in tokenizer.get_added_tokens_decoder().items():
        if token.content.encode() == piece:
            return index
    index = tokenizer.token_to_id(_spelling(piece))
    if index is None:
        raise KeyError(f"{piece!r} is not one token")
    return index


def _spelling(piece: bytes) -> str:
    return piece.decode("latin-1").translate(_BYTE_LEVEL)
