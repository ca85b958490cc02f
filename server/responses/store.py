"""Recent responses, in memory, for requests that refer to them by id."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from cachetools import Cache, LRUCache

from ds4.server.http.body import invalid
from ds4.server.http.errors import NotFoundError
from ds4.server.http.limits import MAX_BODY_BYTES, MAX_MESSAGES
from ds4.server.http.wire import Json, dump
from ds4.server.responses.items import Item, ItemReference, read_item

_ITEM_OVERHEAD = 500
_GONE = "is unknown: it was not stored, was deleted or evicted, or predates a restart"


@dataclass(frozen=True)
class StoredResponse:
    json: str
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
    def __init__(self, max_responses: int = 256, max_characters: int = 64_000_000) -> None:
        # With a floor under each size, the limit on the total also limits the count.
        floor = max_characters // max_responses
        self._responses = LRUCache[str, StoredResponse](
            max_characters, lambda stored: max(stored.characters, floor)
        )

    def put(self, response: Json, given: Sequence[Item]) -> None:
        output = [read_item(item) for item in response["output"]]
        with suppress(ValueError):  # It is larger than the whole store.
            self._responses[response["id"]] = StoredResponse(dump(response), given, output)

    def get(self, response_id: str) -> StoredResponse:
        if response_id not in self._responses:
            raise NotFoundError(f"the response {response_id!r} {_GONE}")
        return self._responses[response_id]

    def delete(self, response_id: str) -> None:
        self.get(response_id)
        del self._responses[response_id]

    def resolve(self, previous_id: str | None, given: Sequence[Item]) -> list[Item]:
        """The conversation that a request's input continues, with references filled in."""
        if previous_id and previous_id not in self._responses:
            raise invalid("previous_response_id", f"{previous_id!r} {_GONE}")
        items = self._responses[previous_id].items if previous_id else []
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
        responses = (Cache.__getitem__(self._responses, key) for key in self._responses)
        return {item.id: item for stored in responses for item in stored.items if item.id in ids}
