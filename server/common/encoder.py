"""What an API must provide to turn the event stream into its own replies."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from ds4.server.http.errors import Problem
from ds4.server.http.wire import DATA_EVENTS, Frame, Framing, Json
from ds4.service.events import Event
from ds4.service.service import Service


class Encoder(ABC):
    """Encodes one response. It takes the same events whether or not the client streams.

    The framing, keep-alives and failures are OpenAI's, unless a subclass has its own.
    """

    framing: Framing = DATA_EVENTS
    id: str | None = None
    """What the client may call the response while it runs, to steer it."""

    def prepare(self, service: Service) -> None:  # noqa: B027
        """Called once the model is loaded, before any event. It may block."""

    @abstractmethod
    def add(self, event: Event) -> Iterable[Frame]:
        """Takes the next event, which is never Failed, and gives the frames to send for it.

        Events before the first token give none unless the client asks, because clients time
        that token by the first frame.
        """

    def end(self) -> Iterable[Frame]:
        """Sent once every choice has finished."""
        return ()

    def keep_alive(self) -> Iterable[Frame]:
        """Something that resets the client's idle timer and changes nothing."""
        return [": keep-alive\n\n"]

    def fail(self, problem: Problem) -> Iterable[Frame]:
        """Sent in place of the end."""
        return [problem.for_openai()]

    @abstractmethod
    def whole(self) -> Json:
        """The body for a client that did not ask for a stream, once every choice has finished."""
