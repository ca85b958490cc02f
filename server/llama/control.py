"""/v1/chat/completions/control, which steers a reply while it runs."""

from typing import Annotated, Literal

from pydantic import Field
from starlette.responses import Response

from ds4.server.common.shapes import Shape
from ds4.server.gateway import Gateway
from ds4.server.http.wire import Json, json_response


class ControlBody(Shape):
    id: Annotated[str, Field(min_length=1)]
    action: Literal["reasoning_end"]


def control(gateway: Gateway, raw: Json) -> Response:
    """A reply may end at any moment, so an unknown id is no error."""
    if gateway.answer_now(ControlBody.read(raw).id):
        return json_response({"success": True})
    return json_response({"success": False, "message": "no running reply has this id"})
