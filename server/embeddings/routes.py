"""/v1/embeddings, /api/embed, /api/embeddings and /v1/rerank."""

import base64
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Literal, cast

from starlette.responses import Response

from ds4.errors import RequestError
from ds4.server.embeddings.body import (
    EmbeddingsBody,
    EmbedOptions,
    OllamaEmbedBody,
    OllamaEmbeddingsBody,
    RerankBody,
)
from ds4.server.embeddings.work import Computed
from ds4.server.gateway import Gateway
from ds4.server.http.limits import MAX_EMBEDDED_NUMBERS
from ds4.server.http.wire import Json, JsonArray, new_id

if TYPE_CHECKING:
    from ds4.service.encoders.service import Encoded, EncoderService

_FEW_INPUTS = 16


class EncoderRoutes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        # Small requests have threads of their own, so a query never waits for a whole corpus.
        self._small = ThreadPoolExecutor(8, "ds4-embed")
        self._large = ThreadPoolExecutor(4, "ds4-embed")

    def embeddings(self, raw: Json) -> Response:
        body = EmbeddingsBody.read(raw)

        def compute(model: "EncoderService") -> Json:
            encoded = _embed(model, body.input, body)
            rows = (
                base64.b64encode(row.astype("<f4").tobytes()).decode()
                if body.encoding_format == "base64"
                else row.tolist()
                for row in encoded.values
            )
            data = ({"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(rows))
            return {"object": "list", "data": JsonArray(data), **_summary(model, encoded)}

        return self._respond(raw, "embedding", len(body.input), compute)

    def ollama_embed(self, raw: Json) -> Response:
        body, received = OllamaEmbedBody.read(raw), time.monotonic_ns()
        inputs = [] if raw.get("input") == "" else body.input

        def compute(model: "EncoderService") -> Json:
            began = time.monotonic_ns()
            encoded = _embed(model, inputs, body, normalize=True)
            return {
                "model": model.name,
                "embeddings": JsonArray(row.tolist() for row in encoded.values),
                "total_duration": time.monotonic_ns() - received,
                "load_duration": began - received,
                "prompt_eval_count": encoded.tokens,
                "truncated": encoded.truncated,
            }

        return self._respond(raw, "embedding", len(inputs), compute)

    def ollama_embeddings(self, raw: Json) -> Response:
        body = OllamaEmbeddingsBody.read(raw)

        def compute(model: "EncoderService") -> Json:
            encoded = _embed(model, [body.prompt] if body.prompt else [], body)
            return {"embedding": encoded.values.ravel().tolist(), "truncated": encoded.truncated}

        return self._respond(raw, "embedding", 1, compute)

    def rerank(self, raw: Json) -> Response:
        body = RerankBody.read(raw)

        def compute(model: "EncoderService") -> Json:
            encoded = model.rerank(body.query, body.documents, truncate=body.truncate)
            ranked = sorted(enumerate(encoded.values.tolist()), key=lambda pair: -pair[1])
            results = JsonArray(
                {"index": index, "relevance_score": score}
                | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
                for index, score in ranked[: body.top_n]
            )
            return {"id": new_id("rerank-"), "results": results, **_summary(model, encoded)}

        return self._respond(raw, "reranker", len(body.documents), compute)

    def _respond(
        self,
        raw: Json,
        kind: Literal["embedding", "reranker"],
        inputs: int,
        compute: Callable[["EncoderService"], Json],
    ) -> Response:
        threads = self._small if inputs <= _FEW_INPUTS else self._large
        return self._gateway.with_model(
            self._gateway.target(raw, kind),
            lambda model: Computed(threads, lambda: compute(cast("EncoderService", model))),
        )


def _embed(
    model: "EncoderService",
    inputs: Sequence[str] | Sequence[Sequence[int]],
    options: EmbedOptions,
    normalize: bool = False,
) -> "Encoded":
    if len(inputs) > (most := MAX_EMBEDDED_NUMBERS // model.info.dimensions):
        raise RequestError(f"input: {model.name} takes at most {most} inputs at once", "input")
    return model.embed(
        inputs,
        input_type=options.input_type,
        dimensions=options.dimensions,
        truncate=options.truncate,
        normalize=normalize,
    )


def _summary(model: "EncoderService", encoded: "Encoded") -> Json:
    usage = {"prompt_tokens": encoded.tokens, "total_tokens": encoded.tokens}
    return {"model": model.name, "usage": usage, "truncated": encoded.truncated}
