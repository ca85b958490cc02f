"""A request from its submission until its client is done with it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from ds4.chat.prompt.plan import Prompt
from ds4.engine.engine import Engine, Ticket
from ds4.service.choice import Choice
from ds4.service.events import Event, Failed, Finished


@dataclass(eq=False)
class Turn:
    prompt: Prompt
    engine: Engine
    to_client: Callable[[Event], None]
    follow_up: Callable[["Turn"], None]
    """Called once, when every choice has ended and the client has closed."""

    def __post_init__(self) -> None:
        self.choices: list[Choice] = []
        self.tickets: list[Ticket] = []
        self.endings: dict[int, Finished | Failed] = {}
        self._lock = threading.Lock()
        self._closed = False

    def emit(self, event: Event) -> None:
        """Passes an event on to a client that is still there, and notes each choice's ending."""
        if not self._closed:
            self.to_client(event)
        if isinstance(event, Finished | Failed):
            with self._lock:
                self.endings[event.choice] = event
                self._follow_up_if_over()

    def close(self) -> None:
        """Cancels the choices that still run. It never blocks, and may be called twice."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            for ticket in self.tickets:
                self.engine.release(ticket)
            self._follow_up_if_over()

    def answer_now(self) -> None:
        for choice in self.choices:
            choice.parser.answer_now()

    def forget(self) -> None:
        """Call after the follow-up, to free the prompt at once.

        The choices refer back to this turn, and that cycle would last until a full collection.
        """
        self.choices.clear()
        self.tickets.clear()
        del self.to_client

    def _follow_up_if_over(self) -> None:
        if self._closed and self.tickets and len(self.endings) == len(self.tickets):
            self.follow_up(self)
