"""The Python API."""

import atexit
import os
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypedDict, Unpack, cast, get_args

from ds4.chat.conversation import Chat, Detail, Image, Message, Role
from ds4.chat.output.deltas import Reasoning, Text
from ds4.chat.switches import read_thinking
from ds4.engine.request import Sampling
from ds4.errors import RequestError
from ds4.file_limit import lenient_file_limit
from ds4.service.events import Finished, Output
from ds4.service.requests import ChatRequest, CompletionRequest, Generation
from ds4.settings import Pooling, Settings

if TYPE_CHECKING:
    import PIL.Image

    from ds4.model.encoder import Vectors
    from ds4.service.encoders.service import EncoderService
    from ds4.service.service import Service

Picture: TypeAlias = "str | os.PathLike[str] | bytes | PIL.Image.Image"
Messages = str | Sequence[Mapping[str, Any]]

_open_services: set["Service | EncoderService"] = set()


class Options(TypedDict, total=False):
    """Per request. Sampling that is left out follows the model's own settings."""

    max_tokens: int
    stop: str | Sequence[str]
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    seed: int


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """More of the answer, or more of the reasoning."""

    text: str = ""
    reasoning: str = ""


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    reasoning: str
    finish_reason: str
    """Either "stop" or "length"."""
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Model:
    """A loaded model, from `load`. Calls from several threads run as one batch."""

    def __init__(self, service: "Service | EncoderService") -> None:
        self._service = service
        _close_all_at_exit()
        _open_services.add(service)

    @property
    def name(self) -> str:
        return self._service.info.name

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._service.info.context

    def chat(
        self,
        messages: Messages,
        *,
        think: bool | None = None,
        thinking_budget: int | None = None,
        images: Sequence[Picture] = (),
        detail: Detail = "auto",
        **options: Unpack[Options],
    ) -> Reply:
        """`messages` is one user message, or mappings with a role and a content.

        `images` go before the last message's text. Each is a path, a file's bytes or a Pillow
        image. A content may also be a list of texts and images, in which a `str` is a text.
        """
        turns = _messages(messages, images, detail)
        return self._reply(_chat_request(turns, think, thinking_budget, options))

    def stream(
        self,
        messages: Messages,
        *,
        think: bool | None = None,
        thinking_budget: int | None = None,
        images: Sequence[Picture] = (),
        detail: Detail = "auto",
        **options: Unpack[Options],
    ) -> Generator[Chunk, None, None]:
        """Like `chat`, as the reply is generated. Closing the generator cancels the reply."""
        request = _chat_request(
            _messages(messages, images, detail), think, thinking_budget, options
        )
        with self._chats().events(request) as events:
            for event in events:
                match event:
                    case Output(delta=Text(text)):
                        yield Chunk(text=text)
                    case Output(delta=Reasoning(text)):
                        yield Chunk(reasoning=text)

    def complete(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Reply:
        """Continue text or token ids, with no chat template."""
        return self._reply(CompletionRequest(_plain(prompt), _generation(options)))

    def embed(
        self,
        texts: str | Sequence[str],
        *,
        input_type: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> "Vectors":
        """A NumPy array with a row for each text, or one vector for a lone string.

        `input_type` picks one of the model's prompts, such as "query" or "document". A text that
        is longer than `context` raises RequestError, unless `truncate` is set.
        """
        vectors = (
            self._encoder()
            .embed(
                _texts(texts, "texts"),
                input_type=input_type,
                dimensions=_plain(dimensions),
                truncate=truncate,
            )
            .values
        )
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> "Vectors":
        """A NumPy array with each document's score, in their order. Higher is better."""
        if not isinstance(query, str):
            raise RequestError("query must be a text", "query")
        texts = _texts(documents, "documents")
        return self._encoder().rerank(query, texts, truncate=truncate).values

    def close(self) -> None:
        """Saves checkpoints to disk and frees the model."""
        self._service.close()
        _open_services.discard(self._service)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _chats(self) -> "Service":
        if not hasattr(self._service, "events"):
            raise RequestError(f"{self.name} embeds or reranks, and cannot write text", "model")
        return cast("Service", self._service)

    def _encoder(self) -> "EncoderService":
        if not hasattr(self._service, "embed"):
            raise RequestError(f"{self.name} is a chat model, and cannot embed or rerank", "model")
        return cast("EncoderService", self._service)

    def _reply(self, request: ChatRequest | CompletionRequest) -> Reply:
        with self._chats().events(request) as events:
            finished = next(event for event in events if isinstance(event, Finished))
        return Reply(
            text=finished.message.content,
            reasoning=finished.message.reasoning or "",
            finish_reason=finished.reason,
            prompt_tokens=finished.usage.prompt_tokens,
            cached_tokens=finished.usage.cached_tokens,
            completion_tokens=finished.usage.completion_tokens,
        )


def load(
    model: str | os.PathLike[str] | None = None,
    *,
    context: int | None = None,
    memory_mb: int | None = None,
    trust_remote_code: bool = False,
    chat_template: str | os.PathLike[str] | None = None,
    pooling: Pooling | None = None,
) -> Model:
    """Load a folder or a Hugging Face name. None is the default model for this machine."""
    # Imported late, so that importing ds4 does not load MLX.
    with lenient_file_limit():
        from ds4.service.options.checks import checked
        from ds4.service.startup import start_any

    settings = Settings(
        model=None if model is None else os.fspath(model),
        context=checked("context", _plain(context)),
        memory_mb=int(checked("memory_mb", _plain(memory_mb)) or 0) or None,
        trust_remote_code=bool(checked("trust_remote_code", _switch(trust_remote_code))),
        chat_template=None if chat_template is None else Path(chat_template),
        pooling=checked("pooling", pooling),
    )
    return Model(start_any(settings))


@cache
def _close_all_at_exit() -> None:
    """One hook serves all models, because a hook cannot be removed and would keep its model."""

    def close_all() -> None:
        for service in list(_open_services):
            service.close()

    # By the time plain atexit handlers run, the thread pool that writes checkpoints is shut.
    getattr(threading, "_register_atexit", atexit.register)(close_all)


def _chat_request(
    turns: tuple[Message, ...], think: bool | None, budget: int | None, options: Options
) -> ChatRequest:
    thinking = read_thinking({"think": _switch(think), "thinking_budget": _plain(budget)})
    return ChatRequest(Chat(turns, thinking=thinking), _generation(options))


def _messages(messages: Messages, images: object, detail: Detail) -> tuple[Message, ...]:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Iterable) or isinstance(messages, Mapping):
        raise RequestError("messages must be a text or a list of messages", "messages")
    if detail not in get_args(Detail):
        raise RequestError("detail must be low, auto or high", "detail")
    turns = [_message(each, f"messages[{n}]", detail) for n, each in enumerate(messages)]
    listed = images if isinstance(images, list | tuple) else [images]
    if turns and listed:
        shown = (_image(each, f"images[{n}]", detail) for n, each in enumerate(listed))
        turns[-1] = turns[-1].with_parts((*shown, *turns[-1].parts()))
    return tuple(turns)


def _message(message: object, place: str, detail: Detail) -> Message:
    if isinstance(message, Mapping):
        role, content = message.get("role"), message.get("content")
        if role in ("system", "user", "assistant") and isinstance(content, str | list | tuple):
            return Message(cast(Role, role)).with_parts(
                part if isinstance(part, str) else _image(part, f"{place}.content[{n}]", detail)
                for n, part in enumerate([content] if isinstance(content, str) else content)
            )
    raise RequestError(
        f"{place} needs a role (system, user or assistant) and a text content", "messages"
    )


def _image(given: object, place: str, detail: Detail) -> Image:
    from ds4.chat.images.local import local_image  # Importing ds4 need not load Pillow.

    return local_image(given, place, detail)


def _texts(given: object, name: str) -> list[str]:
    texts = [given] if isinstance(given, str) else _plain(given)
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise RequestError(f"{name} must be a text or a list of texts", name)
    return texts


def _generation(options: Options) -> Generation:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unknown option {min(unknown)!r}")
    given = {name: _plain(value) for name, value in options.items() if value is not None}
    limit, stop = given.pop("max_tokens", None), given.pop("stop", [])
    stops = tuple(stop) if isinstance(stop, list) else (stop,)
    return Generation(sampling=Sampling(**given), max_tokens=limit, stop=stops)


def _plain(value: Any) -> Any:
    """The value as JSON would give it, so that NumPy's numbers and any collection pass checks."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(entry) for key, entry in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_plain(entry) for entry in value]
    return value


def _switch(value: object) -> object:
    return bool(value) if value in (0, 1) else value
