"""Takes a chat's images through its template and the tokenizer, to rows of a prompt.

Each image becomes a mark in its message's text, so it moves with that text through every repair
and template. In the rendered text, the mark gives way to the family's tokens, with a literal for
each tile's placeholders. That literal repeats a negative id, which names the tile. So the bounds
of an image are read off the tokens, and hold whatever the template did to the text around it.
"""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from weakref import WeakKeyDictionary

import numpy as np

from ds4.cancellation import check_cancelled
from ds4.chat.conversation import Chat, Image, Message, omitted
from ds4.chat.discovery import probes
from ds4.chat.encoding.literals import REPEATED, repeated
from ds4.chat.images.decoder import Decoder
from ds4.chat.images.families import Family, Layout, Pixels
from ds4.chat.images.files import ImageFile
from ds4.chat.prompt.template import Entry, Template
from ds4.chat.tokenizer import Tokenizer
from ds4.errors import RequestError
from ds4.tokens import ImageRows, Tokens

MAX_IMAGES = 1000
"""In one chat."""


class ImageFormat:
    """A model's way of taking images. Safe to use from several threads."""

    def __init__(self, family: Family, tokenizer: Tokenizer, template: Template) -> None:
        self.family, self.decoder = family, Decoder()
        self.placeholder_id = tokenizer.added[family.placeholder]
        self._read = WeakKeyDictionary[Image, tuple[ImageFile, Layout]]()
        marked = _in_parts(["", "ProbeMark", "ProbeText"])
        before = [probes.user(), probes.assistant()]
        written = re.compile(rf"{re.escape(family.in_template)}\s*ProbeMark\s*ProbeText")
        self.roles_with_parts = {
            role
            for role in ("user", "tool")
            if written.search(template.probe([*before, {"role": role, "content": marked}]))
        }
        """The roles whose image parts the template writes in place. Others get only text."""

    def read(self, image: Image) -> tuple[ImageFile, Layout]:
        """Reads the header, once for each image. Raises a RequestError for a bad one."""
        if (found := self._read.get(image)) is None:
            check_cancelled()
            file = ImageFile.read(image)
            found = self._read[image] = (file, self.family.layout(file.size, image.detail))
        return found

    def check_new(self, chat: Chat) -> None:
        """Decodes the images that came since the last reply, so that a bad one is refused at once.

        Older ones are decoded only if the engine finds that its cache lacks them.
        """
        asked = chat.messages[:-1] if chat.continue_last else chat.messages
        new = list(takewhile(lambda message: message.role != "assistant", reversed(asked)))
        # The last goes first, so that those which the engine needs soonest stay cached longest.
        for message in new:
            for _, image in reversed(message.images):
                self.decoder.check(*self.read(image))


def check_image_count(chat: Chat) -> None:
    if (count := sum(len(message.images) for message in chat.messages)) > MAX_IMAGES:
        raise RequestError(f"the chat has {count} images > {MAX_IMAGES} maximum", "messages")


def without_images(chat: Chat, reason: str) -> Chat:
    """The chat for a model that cannot see, with a note in place of each image.

    An image in the user's unanswered message raises a RequestError with `reason`: its author
    expects the model to see it, and can take it out. Refusing an older one would fail every later
    turn too.
    """
    if not any(message.images for message in chat.messages):
        return chat
    latest = next((m for m in reversed(chat.messages) if m.role == "user" or m.tool_calls), None)
    for _, image in latest.images if latest else ():
        field = image.type_field or image.place
        problem = f"this model cannot see images, and reads text only: {reason}"
        raise RequestError(f"{field}: {problem}", field)

    def as_text(message: Message) -> Message:
        texts = (omitted("image") if isinstance(part, Image) else part for part in message.parts())
        return replace(message, content="\n".join(texts), images=())

    return replace(chat, messages=tuple(as_text(m) if m.images else m for m in chat.messages))


class ChatImages:
    """The images of one rendering. For a chat with none, each method returns what it is given."""

    def __init__(self, format: ImageFormat | None) -> None:
        self._format = format
        self._stem = secrets.token_hex(8)
        """Begins each mark. It is random so that no text holds it."""
        self._expansions: dict[str, str] = {}
        self._tiles: list[tuple[ImageFile, Layout, int]] = []

    def marked(self, message: Message) -> Message:
        """A copy whose text has a mark in place of each image."""
        if not message.images:
            return message
        texts = (self._add(part) if isinstance(part, Image) else part for part in message.parts())
        return replace(message, content="".join(texts), images=())

    def as_parts(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        """Gives each mark an image part before it, in the roles where the template takes one."""
        if not (self._format and self._tiles):
            return entries
        roles = self._format.roles_with_parts
        return [
            {**entry, "content": _in_parts(self._split(entry["content"]))}
            if entry["role"] in roles and self._stem in entry["content"]
            else entry
            for entry in entries
        ]

    def expand(self, text: str) -> str:
        """Replaces each mark in escaped text, and what the template wrote for its image part."""
        if not (self._format and self._tiles):
            return text
        pieces, written = self._split(text), self._format.family.in_template
        for index in range(1, len(pieces), 2):
            before, gap = pieces[index - 1], ""
            if before.rstrip().endswith(written):
                before, _, gap = before.rpartition(written)
            pieces[index - 1 : index + 1] = before, self._expansions[pieces[index]] + gap
        return "".join(pieces)

    def readable(self, text: str) -> str:
        """Expanded text, with one placeholder standing for all those of a tile."""
        if not (self._format and self._tiles):
            return text
        return REPEATED.sub(self._format.family.placeholder, text)

    def resolve(self, encoded: Tokens) -> tuple[list[int], tuple[ImageRows, ...]]:
        """Takes the tokens of expanded text. Returns them as the model reads them, and the rows."""
        if not (self._format and self._tiles):
            return encoded.tolist(), ()
        ids, images = np.array(encoded), []
        for start in np.flatnonzero((ids < 0) & (np.diff(ids, prepend=0) != 0)).tolist():
            file, layout, index = self._tiles[~ids[start]]
            digest = file.digest + repr((layout.sizes, int(layout.resample), index)).encode()
            pixels = partial(_tile, self._format.decoder, file, layout, index)
            images.append(ImageRows(start=start, grid=layout.grid, digest=digest, pixels=pixels))
        ids[ids < 0] = self._format.placeholder_id
        return ids.tolist(), tuple(images)

    def _add(self, image: Image) -> str:
        assert self._format, "a model that cannot see gets the chat without its images"
        file, layout = self._format.read(image)
        mark, expansion = f"{self._stem}{len(self._expansions):04}", layout.texts[0]
        for index, text in enumerate(layout.texts[1:]):
            expansion += repeated(~len(self._tiles), layout.grid[0] * layout.grid[1]) + text
            self._tiles.append((file, layout, index))
        self._expansions[mark] = expansion
        return mark

    def _split(self, text: str) -> list[str]:
        """Texts at the even places, and marks at the odd ones."""
        first, *rest = text.split(self._stem)
        return [first, *(piece for each in rest for piece in (self._stem + each[:4], each[4:]))]


def _in_parts(pieces: Sequence[str]) -> list[Entry]:
    """A mark is a part of its own, so that a template trims the text beside it as it would."""
    parts: list[Entry] = []
    for index, piece in enumerate(pieces):
        parts += [{"type": "image"}] if index % 2 else []
        parts += [{"type": "text", "text": piece}] if piece else []
    return parts


def _tile(decoder: Decoder, file: ImageFile, layout: Layout, index: int) -> Pixels:
    return decoder.tiles(file, layout)[index]
