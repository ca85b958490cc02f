"""Starts a new turn if the model adds nothing to the assistant message that it was to continue."""

import threading
from collections.abc import Callable

from ds4.chat.output.deltas import Text
from ds4.errors import Ds4Error, EngineError
from ds4.service.events import Event, Failed, Finished, Output
from ds4.service.requests import Handle


class Continuation:
    """Stands between a continued reply and its client, who sees the events of one turn only.

    Events are held back until a choice says something. If every choice ends its turn without
    doing so, the held events are dropped and the new turn's events take their place.
    """

    def __init__(
        self, choices: int, emit: Callable[[Event], None], new_turn: Callable[[], Handle]
    ) -> None:
        """`new_turn` submits the request again, as a new turn whose events go to `emit`."""
        self._choices, self._emit, self._new_turn = choices, emit, new_turn
        self._held: list[Event] | None = []
        self._silent_choices = 0
        self._turns: list[Handle] = []
        self._closed = False
        self._lock = threading.Lock()

    def emit(self, event: Event) -> None:
        """Takes the continued reply's events, on the engine thread."""
        if self._held is None:
            self._emit(event)
            return
        self._held.append(event)
        if isinstance(event, Finished) and event.reason == "stop" and event.stop_string is None:
            self._silent_choices += 1
            if self._silent_choices == self._choices:
                # Rendering must not hold up the engine thread.
                threading.Thread(target=self._restart, name="ds4-new-turn", daemon=True).start()
        elif isinstance(event, Finished | Failed) or _says_something(event):
            held, self._held = self._held, None
            for each in held:
                self._emit(each)

    def owning(self, turn: Handle) -> "Continuation":
        """Has `close` close this turn too. If that was called already, the turn closes now."""
        with self._lock:
            if not self._closed:
                self._turns.append(turn)
                return self
        turn.close()
        return self

    def close(self) -> None:
        with self._lock:
            self._closed, turns, self._turns = True, self._turns, []
        for turn in turns:
            turn.close()

    def answer_now(self) -> None:
        for turn in self._turns:
            turn.answer_now()

    def _restart(self) -> None:
        try:
            if not self._closed:
                self.owning(self._new_turn())
        except Exception as error:  # The client waits for an ending, whatever went wrong.
            failure = error if isinstance(error, Ds4Error) else EngineError(repr(error))
            for choice in range(self._choices):
                self._emit(Failed(choice, failure))


def _says_something(event: Event) -> bool:
    if not isinstance(event, Output):
        return False
    return not isinstance(event.delta, Text) or bool(event.delta.text.strip())
