"""The file that /save writes."""

import json
from collections.abc import Sequence
from pathlib import Path

from ds4.chat.conversation import Message
from ds4.errors import Ds4Error

VERSION = 1


def save_transcript(path: Path, model: str, messages: Sequence[Message]) -> None:
    """Never replaces a file. The JSON form is also the body of a chat completion."""
    if path.suffix.lower() == ".json":
        listed = [{"role": message.role, "content": message.content} for message in messages]
        record = {"version": VERSION, "model": model, "messages": listed}
        text = json.dumps(record, indent=2, ensure_ascii=False)
    else:
        sections = (f"## {message.role.title()}\n\n{message.content}" for message in messages)
        text = "\n\n".join([f"# {model}", *sections])
    try:
        with path.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"{text}\n")
    except FileExistsError as error:
        raise Ds4Error(f"{path} exists already; choose another name.") from error
    except OSError as error:
        raise Ds4Error(f"cannot write {path}: {error.strerror}") from error
