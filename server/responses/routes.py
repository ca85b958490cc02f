"""/v1/responses, and the routes for stored responses."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from ds4.chat.switches import read_thinking
from ds4.server.common.shapes import Shape
from ds4.server.gateway import Gateway
from ds4.server.http.body import invalid
from ds4.server.http.wire import Json, dump, json_response
from ds4.server.responses.body import ResponsesBody
from ds4.server.responses.encoder import ResponseEncoder
from ds4.server.responses.store import ResponseStore


def create(gateway: Gateway, store: ResponseStore, raw: Json) -> Response:
    body = ResponsesBody.read(raw)
    items = store.resolve(body.previous_response_id, body.input)

    def remember(response: Json) -> None:
        if body.store:
            store.put(response, items)

    target = gateway.target(raw)
    encoder = ResponseEncoder(target.name, body, raw, body.offered(items), remember)
    return gateway.respond(
        target, encoder, body.request(items, read_thinking(raw)), stream=body.stream
    )


def input_tokens(gateway: Gateway, store: ResponseStore, raw: Json) -> Response:
    body = ResponsesBody.read(raw)
    items = store.resolve(body.previous_response_id, body.input)
    chat = body.request(items, read_thinking(raw)).chat
    head = {"object": "response.input_tokens"}
    return gateway.with_chat_model(
        raw, lambda service: head | {"input_tokens": service.count_tokens(chat)}
    )


async def retrieve(store: ResponseStore, request: Request) -> Response:
    stored = store.get(request.path_params["id"])
    if request.query_params.get("stream") == "true":
        raise invalid("stream", "only a background response can be streamed again")
    return Response(stored.json, media_type="application/json")


async def delete(store: ResponseStore, request: Request) -> Response:
    store.delete(request.path_params["id"])
    return json_response({"id": request.path_params["id"], "object": "response", "deleted": True})


class PageQuery(Shape):
    model_config = ConfigDict(strict=False)

    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


async def input_items(store: ResponseStore, request: Request) -> Response:
    query = PageQuery.read(dict(request.query_params))
    items = store.get(request.path_params["id"]).input[:: 1 if query.order == "asc" else -1]
    if query.after is not None:
        # Ids can repeat. Going on from the last match keeps a client from paging for ever.
        ends = {item.id: index + 1 for index, item in enumerate(items)}
        if query.after not in ends:
            raise invalid("after", f"{query.after!r} is not among this response's input items")
        items = items[ends[query.after] :]
    page = items[: query.limit]
    fields = {
        "object": "list",
        "first_id": page[0].id if page else "",
        "last_id": page[-1].id if page else "",
        "has_more": len(items) > len(page),
    }
    data = ",".join(item.listing for item in page)
    return Response(f'{{"data":[{data}],{dump(fields)[1:]}', media_type="application/json")
