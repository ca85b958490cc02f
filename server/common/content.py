"""The parts of a message's content: text, images, and attachments that no model is given."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from ds4.chat.conversation import Image, omitted
from ds4.server.common.shapes import Many, Shape, by_type, refuse, string_or_list

_ATTACHMENTS = {
    "audio": ("audio", "audio_url", "input_audio", "output_audio"),
    "video": ("video", "video_url", "input_video"),
    "file": ("file", "input_file", "document", "container_upload", "browser_state"),
}
_MEDIUM = {kind: medium for medium, kinds in _ATTACHMENTS.items() for kind in kinds}
_ONLY_TEXT_AND_IMAGES = "this server reads only text and images"


class Part(Shape):
    """A part that the model is not shown. Subclasses have something to show."""

    type: str = "text"

    def as_text(self) -> str | None:
        return None

    def shown(self, place: str) -> Iterator[str | Image]:
        """What a model that can see gets. `place` is this part's field in the request."""
        if (text := self.as_text()) is not None:
            yield text

    def is_readable(self) -> bool:
        """False if `as_text` stands in for something that the model cannot read."""
        return True


class TextPart(Part):
    text: str

    def as_text(self) -> str:
        return self.text


class Refusal(Part):
    refusal: str = ""

    def as_text(self) -> str:
        return self.refusal


class Attachment(Part):
    def as_text(self) -> str:
        return omitted(_MEDIUM[self.type])

    def is_readable(self) -> bool:
        return False


class ImageSource(Shape):
    url: str | None = None
    data: str | None = None
    detail: Literal["auto", "low", "high", "original"] | None = None


_AS_URL = BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)


class ImagePart(Part):
    """OpenAI's two forms have an `image_url`, and Anthropic's has a `source`."""

    image_url: Annotated[ImageSource | None, _AS_URL] = None
    source: ImageSource = ImageSource()
    detail: Literal["auto", "low", "high", "original"] = "auto"

    def as_text(self) -> str:
        return omitted("image")

    def shown(self, place: str) -> Iterator[Image]:
        source = self.image_url or self.source
        detail = source.detail or self.detail
        data = source.url if source.data is None else source.data
        yield Image(data, place, "high" if detail == "original" else detail, f"{place}.type")


PARTS: dict[str, type[Part]] = {
    **dict.fromkeys(
        ("text", "input_text", "output_text", "reasoning_text", "summary_text"), TextPart
    ),
    "refusal": Refusal,
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), ImagePart),
    **dict.fromkeys(_MEDIUM, Attachment),
}
AS_TEXT_PART = string_or_list(lambda text: {"type": "text", "text": text})
Content = Annotated[Many[Annotated[Part, by_type(PARTS, "text")]], AS_TEXT_PART]


def text_of(parts: Iterable[Part], separator: str = "\n") -> str:
    return separator.join(text for part in parts if (text := part.as_text()) is not None)


def shown_in(content: Sequence[Part], field: str) -> Iterator[str | Image]:
    """The texts and images of the parts that the request has at `field`."""
    for index, part in enumerate(content):
        yield from part.shown(f"{field}[{index}]")


class Authored(Shape):
    """A message in any of the APIs, each of which narrows these fields to what it allows."""

    role: str
    content: Content


def _refuse_new_attachments(items: Sequence[Shape]) -> Sequence[Shape]:
    """Only the latest user message is checked.

    Its author expects the model to see the attachment, and can take it out. Refusing an older one
    would fail every later turn too, so there the model gets a placeholder.
    """
    for index, item in reversed(list(enumerate(items))):
        if isinstance(item, Authored) and item.role == "user":
            for place, part in enumerate(item.content):
                if not part.is_readable():
                    problem = f"cannot take {part.type!r} content: {_ONLY_TEXT_AND_IMAGES}"
                    raise refuse((index, "content", place, "type"), problem)
            break
    return items


NO_NEW_ATTACHMENTS = AfterValidator(_refuse_new_attachments)
"""For a body's list of messages."""
