"""The bodies of OpenAI's and Ollama's embedding requests, and of Cohere's and Jina's rerank."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ds4.server.common.shapes import Element, Integer, Limit, Many, Shape, expecting, string_or_list
from ds4.server.http.limits import MAX_INPUTS

_Inputs = Annotated[Many[Element], Field(max_length=MAX_INPUTS)]


def _as_batch(value: object) -> object:
    is_one = isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int)
    return [value] if is_one else value


class EmbedOptions(Shape):
    dimensions: Integer | None = None
    input_type: str | None = None
    truncate: bool = False


class EmbeddingsBody(EmbedOptions):
    input: Annotated[
        Annotated[_Inputs[str] | _Inputs[Many[Integer]], Field(min_length=1)],
        expecting(f"a text or a list of token ids, or a list of 1 to {MAX_INPUTS} of either"),
        BeforeValidator(_as_batch),
    ]
    encoding_format: Literal["float", "base64"] = "float"


class OllamaEmbedBody(EmbedOptions):
    input: Annotated[_Inputs[str], string_or_list(str)] = Field(default_factory=list)
    truncate: bool = True


class OllamaEmbeddingsBody(EmbedOptions):
    prompt: str = ""


def _document_text(value: object) -> object:
    return value.get("text") if isinstance(value, dict) else value


class RerankBody(Shape):
    query: str
    documents: _Inputs[Annotated[str, BeforeValidator(_document_text)]]
    top_n: Limit | None = None
    return_documents: bool = False
    truncate: bool = False

    unsupported: ClassVar = {
        "max_tokens_per_doc": (),
        "max_chunks_per_doc": (1,),
    }
