"""The file that /save writes."""

import base64
import json
import mimetypes
from collections.abc import Sequence
from pathlib import Path

from ds4.chat.conversation import Image, Message
from ds4.errors import Ds4Error

VERSION = 1


def save_transcript(path: Path, model: str, messages: Sequence[Message]) -> None:
    """Never replaces a file. The JSON form is also the body of a chat completion."""
    if path.suffix.lower() == ".json":
        record = {"version": VERSION, "model": model, "messages": list(map(as_json, messages))}
        text = json.dumps(record, indent=2, ensure_ascii=False)
    else:
        sections = (f"## {message.role.title()}\n\n{_as_markdown(message)}" for message in messages)
        text = "\n\n".join([f"# {model}", *sections])
    try:
        with path.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"{text}\n")
    except FileExistsError as error:
        raise Ds4Error(f"{path} exists already; choose another name.") from error
    except OSError as error:
        raise Ds4Error(f"cannot write {path}: {error.strerror}") from error


def as_json(message: Message) -> dict[str, object]:
    """The message as a chat completion takes it, with its images inline."""
    content = list(map(_as_part, message.parts())) if message.images else message.content
    return {"role": message.role, "content": content}


def _as_part(part: str | Image) -> dict[str, object]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    assert isinstance(part.source, bytes)
    media_type = mimetypes.guess_type(part.place)[0] or "application/octet-stream"
    url = f"data:{media_type};base64,{base64.b64encode(part.source).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": part.detail}}


def _as_markdown(message: Message) -> str:
    return "\n\n".join(
        part if isinstance(part, str) else f"![]({Path(part.place).absolute().as_uri()})"
        for part in message.parts()
    )
