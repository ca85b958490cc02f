"""What a chat talks to, and the kind of it that runs in this process."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from ds4.cli.configuration import Configuration
from ds4.errors import Ds4Error
from ds4.model.library.names import matching_names, suggestion
from ds4.service.events import Event
from ds4.service.requests import ChatRequest, Handle

if TYPE_CHECKING:
    from ds4.service.service import Service


class Backend(Protocol):
    name: str
    context: int | None
    thinks: bool
    sees: bool

    def submit(self, request: ChatRequest, emit: Callable[[Event], None]) -> Handle:
        """Calls `emit` on another thread. Closing the result cancels the reply."""

    def model_names(self) -> list[str]:
        """The chat models that `switch` takes."""

    def switch(self, name: str) -> None:
        """Raises Ds4Error, and keeps the present model, if it cannot."""


class LocalBackend:
    def __init__(self, service: "Service", configuration: Configuration) -> None:
        """Takes over `service`, which runs the configuration's default model."""
        self._configuration = configuration
        self._default_name = service.info.name
        self._use(service)

    def submit(self, request: ChatRequest, emit: Callable[[Event], None]) -> Handle:
        return self._service.submit(request, emit)

    def model_names(self) -> list[str]:
        names = [m.name for m in self._configuration.catalogue.models() if m.kind == "chat"]
        return list(dict.fromkeys([self._default_name, *names]))

    def switch(self, name: str) -> None:
        chosen = choose_model(self._configuration.catalogue.expand(name), self.model_names())
        if chosen == self.name:
            return
        # The two might not fit in memory together.
        self.close()
        try:
            self._load(chosen)
        except Ds4Error:
            self._load(self.name)
            raise

    def close(self) -> None:
        self._service.close()

    def _load(self, name: str) -> None:
        from ds4.service.startup import start  # Late, because it loads MLX.

        given = self._configuration
        self._use(
            start(given.settings() if name == self._default_name else given.other_settings(name))
        )

    def _use(self, service: "Service") -> None:
        self._service = service
        self.name, self.thinks = service.info.name, service.info.thinks
        self.sees = service.info.sees
        self.context: int | None = service.info.context


def choose_model(name: str, names: list[str]) -> str:
    match matching_names(name, names):
        case [chosen]:
            return chosen
        case []:
            raise Ds4Error(f"there is no chat model named {name}{suggestion(name, names)}")
        case several:
            raise Ds4Error(f"{name} could be {' or '.join(several)}; give the full name")
