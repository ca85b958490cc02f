"""Recent responses, in memory, for requests that refer to them by id."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from cachetools import Cache, LRUCache

from ds4.server.http.body import invalid
from ds4.server.http.errors import HttpError
from ds4.server.http.limits import MAX_BODY_BYTES, MAX_MESSAGES
from ds4.server.http.wire import Json, encode
from ds4.server.responses.items import Item, ItemReference, read_item

_ITEM_OVERHEAD = 500
_GONE = "is unknown: it was not stored, was deleted or evicted, or predates a restart"


@dataclass(frozen=True)
class StoredResponse:
    json: bytes
    input: Sequence[Item]
    """The whole conversation before it, so that it outlives the responses it was built on."""
    output: Sequence[Item]

    @property
    def items(self) -> list[Item]:
        return [*self.input, *self.output]

    @property
    def characters(self) -> int:
        return len(self.json) + sum(len(item.listing) + _ITEM_OVERHEAD for item in self.items)


class ResponseStore:
    """Safe to use from several threads."""

    def __init__(self, max_responses: int = 256, max_characters: int = 64_000_000) -> None:
        # With a floor under each size, the limit on the total also limits the count.
        floor = max_characters // max_responses
        self._responses = LRUCache[str, StoredResponse](
            max_characters, lambda stored: max(stored.characters, floor)
        )
        self._lock = threading.RLock()

    def put(self, response: Json, given: Sequence[Item]) -> None:
        output = [read_item(_without_logprobs(item)) for item in response["output"]]
        stored = StoredResponse(encode(response), given, output)
        with self._lock, suppress(ValueError):  # It may be larger than the whole store.
            self._responses[response["id"]] = stored

    def get(self, response_id: str) -> StoredResponse:
        with self._lock:
            if response_id not in self._responses:
                raise HttpError(404, f"the response {response_id!r} {_GONE}")
            return self._responses[response_id]

    def delete(self, response_id: str) -> None:
        with self._lock:
            self.get(response_id)
            del self._responses[response_id]

    def resolve(self, previous_id: str | None, given: Sequence[Item]) -> list[Item]:
        """The conversation that a request's input continues, with references filled in."""
        try:
            items = self.get(previous_id).items if previous_id else []
        except HttpError:
            raise invalid("previous_response_id", f"{previous_id!r} {_GONE}") from None
        found = self._find({item.id for item in given if isinstance(item, ItemReference)})
        for index, item in enumerate(given):
            if isinstance(item, ItemReference) and item.id not in found:
                raise invalid(f"input[{index}].id", f"{item.id!r} {_GONE}")
            items.append(found[item.id] if isinstance(item, ItemReference) else item)
        # References let a short request stand for more than the limits on a body allow.
        if len(items) > MAX_MESSAGES or sum(len(item.listing) for item in items) > MAX_BODY_BYTES:
            most = f"{MAX_MESSAGES} items or {MAX_BODY_BYTES} characters"
            raise invalid("input", f"with what it refers to, it comes to more than {most}")
        return items

    def _find(self, ids: set[str]) -> dict[str, Item]:
        if not ids:
            return {}
        # The base class's look-up does not count as a use of each response.
        with self._lock:
            responses = [Cache.__getitem__(self._responses, key) for key in self._responses]
        return {item.id: item for stored in responses for item in stored.items if item.id in ids}


def _without_logprobs(item: Json) -> Json:
    """The stored response keeps them. A second copy, in the item, would never be read."""
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
