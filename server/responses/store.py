"""Recent conversations, in memory, for requests that refer to them by id."""

from collections.abc import Sequence
from contextlib import suppress

from cachetools import Cache, LRUCache

from ds4.server.http.body import invalid
from ds4.server.http.limits import MAX_BODY_BYTES, MAX_MESSAGES
from ds4.server.responses.items import Item

_ITEM_OVERHEAD = 500
_GONE = "is unknown: it was not stored, has been evicted, or predates a restart"


class ResponseStore:
    def __init__(self, max_responses: int = 256, max_characters: int = 64_000_000) -> None:
        def size(items: Sequence[Item]) -> int:
            # The floor makes one limit on the total size a limit on the count too.
            characters = sum(item.characters + _ITEM_OVERHEAD for item in items)
            return max(characters, max_characters // max_responses)

        self._conversations = LRUCache[str, Sequence[Item]](max_characters, size)

    def put(self, response_id: str, items: Sequence[Item]) -> None:
        """Keep the whole conversation, so that it outlives the responses it was built on."""
        with suppress(ValueError):  # It is larger than the whole store.
            self._conversations[response_id] = items

    def resolve(self, previous_id: str | None, given: Sequence[Item]) -> list[Item]:
        """The conversation that a request's input continues, with references filled in."""
        items: list[Item] = []
        if previous_id:
            if previous_id not in self._conversations:
                raise invalid("previous_response_id", f"{previous_id!r} {_GONE}")
            items += self._conversations[previous_id]
        for index, item in enumerate(given):
            items.append(self._find(item.id, index) if item.type == "item_reference" else item)
        # References let a short request stand for more than the limits on a body allow.
        if len(items) > MAX_MESSAGES or sum(item.characters for item in items) > MAX_BODY_BYTES:
            most = f"{MAX_MESSAGES} items or {MAX_BODY_BYTES} characters"
            raise invalid("input", f"with what it refers to, it comes to more than {most}")
        return items

    def _find(self, item_id: str, index: int) -> Item:
        for key in self._conversations:
            items = Cache.__getitem__(self._conversations, key)  # This does not count as a use.
            for item in items:
                if item_id and item.id == item_id:
                    return item
        raise invalid(f"input[{index}].id", f"{item_id!r} {_GONE}")
