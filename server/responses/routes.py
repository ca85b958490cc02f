"""/v1/responses."""

from starlette.requests import Request
from starlette.responses import Response

from ds4.chat.prompt.switches import read_thinking
from ds4.server.gateway import Gateway
from ds4.server.http.body import read_body
from ds4.server.http.wire import Json
from ds4.server.responses.body import ResponsesBody
from ds4.server.responses.encoder import ResponseEncoder
from ds4.server.responses.items import Item
from ds4.server.responses.store import ResponseStore


async def responses(gateway: Gateway, store: ResponseStore, request: Request) -> Response:
    raw, body = await read_body(request, ResponsesBody.read)
    items = store.resolve(body.previous_response_id, body.input)

    def remember(response: Json) -> None:
        if body.store:
            store.put(response["id"], [*items, *map(Item.read, response["output"])])

    encoder = ResponseEncoder(gateway.service.info.name, body, raw, remember)
    return gateway.respond(encoder, body.request(items, read_thinking(raw)), stream=body.stream)
