"""The parts of a message's content: text, and attachments that a text model cannot read."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Protocol

from ds4.server.common.shapes import Many, Shape, by_type, refuse, string_or_list

_ATTACHMENTS = {
    "image": ("image", "image_url", "input_image", "computer_screenshot"),
    "audio": ("audio", "audio_url", "input_audio", "output_audio"),
    "video": ("video", "video_url", "input_video"),
    "file": ("file", "input_file", "document", "container_upload", "browser_state"),
}
_MEDIUM = {kind: medium for medium, kinds in _ATTACHMENTS.items() for kind in kinds}


def placeholder(medium: str) -> str:
    return f"[{medium} omitted: this model reads only text]"


class Part(Shape):
    """A part that the model is not shown. Subclasses have something to show."""

    type: str = "text"

    def as_text(self) -> str | None:
        return None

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
        return placeholder(_MEDIUM[self.type])

    def is_readable(self) -> bool:
        return False


PARTS: dict[str, type[Part]] = {
    **dict.fromkeys(
        ("text", "input_text", "output_text", "reasoning_text", "summary_text"), TextPart
    ),
    "refusal": Refusal,
    **dict.fromkeys(_MEDIUM, Attachment),
}
AS_TEXT_PART = string_or_list(lambda text: {"type": "text", "text": text})
Content = Annotated[Many[Annotated[Part, by_type(PARTS, "text")]], AS_TEXT_PART]


def text_of(parts: Iterable[Part], separator: str = "\n") -> str:
    return separator.join(text for part in parts if (text := part.as_text()) is not None)


def unreadable_in(content: Sequence[Part]) -> Iterator[tuple[str, str]]:
    """Each attachment's field within its message, and its type."""
    for index, part in enumerate(content):
        if not part.is_readable():
            yield f"content[{index}].type", part.type


class HasAttachments(Protocol):
    @property
    def from_user(self) -> bool: ...

    def attachments(self) -> Iterable[tuple[str, str]]: ...


def refuse_new_attachments(field: str, messages: Sequence[HasAttachments]) -> None:
    """For a body's validator. Only the latest user message is checked.

    Its author expects the model to see the attachment, and can take it out. Refusing an older one
    would fail every later turn too, so there the model gets a placeholder.
    """
    latest = [(index, message) for index, message in enumerate(messages) if message.from_user][-1:]
    for index, message in latest:
        for place, kind in message.attachments():
            problem = f"cannot take {kind!r} content: this server reads and writes text only"
            raise refuse(f"{field}[{index}].{place}", problem)
