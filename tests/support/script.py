"""What a tiny model says.

The next token depends only on the current one, so a script is a map from piece to piece. Each
piece is one token and can appear only once. With the template in `templates.py`:

    Script()                        thinks, answers, stops; with thinking off, answers at once
    Script(thinking="endless")      thinks until `</think>` is forced on it, then answers
    Script(thinking="unclosed")     ends the turn inside the think block
    Script(endless=True)            repeats its answer and never stops
    Script(call=("get_weather", {"city": "Oslo"}))
                                    thinks (if on) and calls; after a tool result, answers at once
    Script(answer=("Ahoy", b"\\xe2", b"\\x82", b"\\xac"))
                                    spreads a euro sign over three tokens
    Script(chains=(("Knock", " who?", " Nobody."),))
                                    also continues a prompt that ends in "Knock", then stops

A token with no successor leads to the answer, so any plain completion is `answer_text`. The
exceptions are the template's cues: a final "\\n" starts thinking, and "\\n\\n" what follows it.

Text is one token a byte, apart from "\\n\\n" and the pieces. A reply sent back as history thus has
the ids that were sampled. Keep your own pieces unlike the text of your prompts.
"""

import json
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

Piece = str | bytes


@dataclass(frozen=True, kw_only=True)
class Script:
    thought: tuple[Piece, ...] = ("Hmmm,", " pondering", " thine", " riddle.")
    answer: tuple[Piece, ...] = ("Ahoy", " matey,", " yo-ho", " landlubber!")
    thinking: Literal["closed", "unclosed", "endless"] = "closed"
    endless: bool = False
    call: tuple[str, dict] | None = None
    """The name and arguments of a Hermes-JSON tool call."""
    chains: tuple[tuple[Piece, ...], ...] = ()
    """More runs of pieces. They overrule the links above, which adapts a script to any template.
    A run whose last piece leads nowhere else ends the turn."""

    @property
    def thought_text(self) -> str:
        return _text(self.thought)

    @property
    def answer_text(self) -> str:
        return _text(self.answer)

    def successors(self, opens_thinking: bool, end: str) -> dict[bytes, bytes]:
        """Each piece's successor. `opens_thinking`: the model writes `<think>` itself."""
        after_thought = {"closed": "</think>", "unclosed": end, "endless": self.thought[0]}
        links = _links(
            ("\n", "<think>" if opens_thinking else self.thought[0]),
            ("<think>", *self.thought, after_thought[self.thinking]),
            ("</think>", "\n\n", *((*self._call_pieces(), end) if self.call else self.answer[:1])),
            (*self.answer, self.answer[0] if self.endless else end),
        )
        links |= _links(*self.chains)
        for chain in self.chains:
            if chain[-1] != end:
                links.setdefault(as_bytes(chain[-1]), as_bytes(end))
        return links

    def _call_pieces(self) -> tuple[str, ...]:
        name, arguments = self.call
        text = json.dumps(arguments, ensure_ascii=False)
        half = len(text) // 2
        head = f'\n{{"name": "{name}", "arguments": '
        # The cuts fall inside the name and the arguments, where a streaming parser must cope.
        cut = head.index(name, len('\n{"name": "')) + 1
        body = (head[:cut], head[cut:] + text[:half], text[half:] + "}\n")
        return ("<tool_call>", *body, "</tool_call>")


def as_bytes(piece: Piece) -> bytes:
    return piece.encode() if isinstance(piece, str) else piece


def _text(pieces: tuple[Piece, ...]) -> str:
    return b"".join(map(as_bytes, pieces)).decode(errors="replace")


def _links(*chains: tuple[Piece, ...]) -> dict[bytes, bytes]:
    links: dict[bytes, bytes] = {}
    for chain in chains:
        for piece, successor in pairwise(map(as_bytes, chain)):
            if links.setdefault(piece, successor) != successor:
                raise ValueError(f"{piece!r} cannot lead to {links[piece]!r} and {successor!r}")
    return links
