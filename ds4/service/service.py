"""The one door to the model, for every API."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from queue import SimpleQueue

from ds4.chat.conversation import Chat, Infill
from ds4.chat.format import ChatFormat
from ds4.chat.prompt.plan import Prompt
from ds4.chat.prompt.replay import SampledTurn
from ds4.engine.engine import Engine
from ds4.engine.request import Request
from ds4.engine.status import Status
from ds4.errors import ContextOverflowError, RequestError
from ds4.service.choice import Choice
from ds4.service.context import prompt_after
from ds4.service.continuation import Continuation
from ds4.service.events import Event, Failed, Finished
from ds4.service.info import ModelInfo
from ds4.service.options.defaults import Defaults
from ds4.service.request_log import RequestLog
from ds4.service.requests import ChatRequest, CompletionRequest, Generation, Handle
from ds4.service.turn import Turn
from ds4.service.warming import as_warm
from ds4.speculate.lookup.sources import SourceBuilder

log = logging.getLogger(__name__)


class Service:
    def __init__(
        self,
        engine: Engine,
        chats: ChatFormat,
        info: ModelInfo,
        request_log: RequestLog,
        defaults: Defaults,
        sources: SourceBuilder | None,
    ) -> None:
        """`sources` is None if no drafter would read them."""
        self.info = info
        self._engine = engine
        self.chat_format = chats
        self._request_log = request_log
        self._defaults = defaults
        self._sources = sources
        self._follow_ups = ThreadPoolExecutor(1, thread_name_prefix="ds4-follow-up")

    def submit(
        self, request: ChatRequest | CompletionRequest, emit: Callable[[Event], None]
    ) -> Handle:
        """Blocks while it renders and tokenizes. A RequestError comes before anything runs.

        `emit` is called on the engine thread, and must not block.
        """
        request = self._defaults.resolve(request)
        if isinstance(request, ChatRequest) and any(each.images for each in request.chat.messages):
            self._make_room_for_tower()
        prompt = self._prompt(request)
        if not (prompt.may_be_finished and isinstance(request, ChatRequest)):
            return self._start(request, prompt, emit)
        anew = replace(request, chat=replace(request.chat, continue_last=False))
        continuation = Continuation(request.generation.n, emit, lambda: self.submit(anew, emit))
        return continuation.owning(self._start(request, prompt, continuation.emit))

    def _start(
        self,
        request: ChatRequest | CompletionRequest,
        prompt: Prompt,
        emit: Callable[[Event], None],
    ) -> Turn:
        generation, sampling = request.generation, request.generation.sampling
        chats, is_chat = self.chat_format, isinstance(request, ChatRequest)
        field = "messages" if is_chat else "prompt"
        if not prompt.tokens:
            raise RequestError("the prompt has no tokens", field)
        free_tokens, limit = self._free_tokens(len(prompt.tokens), field), generation.max_tokens
        shared = Request(
            prompt=prompt.model_input(),
            max_tokens=free_tokens if limit is None else min(limit, free_tokens),
            stop_ids=frozenset() if generation.ignore_eos else chats.stop_ids.ids | prompt.stop_ids,
            min_tokens=generation.min_tokens,
            logprobs=generation.logprobs,
            prompt_logprobs=generation.logprobs if generation.scores_prompt else None,
            marks=prompt.marks,
        )
        if not (shared.max_tokens or generation.scores_prompt):
            shared = as_warm(shared, prompt, chats)
        if self._sources and shared.max_tokens > 1:
            shared = replace(shared, sources=self._sources.build(prompt, generation.prediction))
        if isinstance(request, CompletionRequest) and request.group is not None:
            shared = replace(shared, group=request.group)
        turn = Turn(prompt, self._engine, emit, self._queue_follow_up)
        turn.choices += (
            Choice(
                index=index,
                prompt=prompt.tokens,
                free_tokens=free_tokens,
                scores_prompt=generation.scores_prompt,
                parser=chats.parser(prompt, generation.stop, ignore_eos=generation.ignore_eos),
                token_bytes=chats.token_bytes,
                emit=turn.emit,
            )
            for index in range(generation.n)
        )
        for choice in turn.choices:
            # The offset is large so that seed 1's second choice differs from seed 2's first.
            seed = None if sampling.seed is None else sampling.seed + (choice.index << 64)
            own = replace(
                shared, sampling=replace(sampling, seed=seed), constrained=choice.parser.constrained
            )
            turn.tickets.append(self._engine.submit(own, choice))
        return turn

    @contextmanager
    def events(self, request: ChatRequest | CompletionRequest) -> Iterator[Iterator[Event]]:
        """`submit` for a caller that may block. A failure is raised, and leaving cancels."""
        inbox: SimpleQueue[Event] = SimpleQueue()

        def receive() -> Iterator[Event]:
            open_choices = request.generation.n
            while open_choices:
                event = inbox.get()
                if isinstance(event, Failed):
                    raise event.error
                open_choices -= isinstance(event, Finished)
                yield event

        with closing(self.submit(request, inbox.put)):
            yield receive()

    def count_tokens(self, chat: Chat) -> int:
        """The length of the prompt that `submit` would make of this chat."""
        return self.chat_format.count(self._with_defaults(chat).chat)

    def prompt_text(self, chat: Chat) -> str:
        return self.chat_format.prompt_text(self._with_defaults(chat).chat)

    def default_generation(self) -> Generation:
        """What a chat gets if it sets nothing."""
        return self._with_defaults(Chat(())).generation

    def status(self) -> Status:
        return self._engine.status()

    def wait_until_idle(self, most_seconds: float | None = None) -> None:
        """Returns once the closed requests' background work is done and none is running.

        `most_seconds` bounds each of two waits: for the requests, and for the work after them.
        """
        self._engine.wait_until_idle(most_seconds)
        self._follow_ups.submit(self._engine.wait_until_idle, most_seconds).result()

    def fit_budget(self) -> None:
        """Gives up the memory and disk space that other loaded models have taken. Never blocks."""
        self._engine.post(lambda loop: loop.fit_budget())

    def suspend(self, most_seconds: float) -> list[SampledTurn]:
        """Finishes the queued rebuilds, writes every chat to disk however short, and closes.

        Returns the remembered tool calls, for `resume` on the same model's next service.
        """
        self.wait_until_idle(most_seconds)
        self._engine.post(lambda loop: loop.cache.suspend())
        self.close()
        return self.chat_format.call_memory.turns()

    def resume(self, calls: list[SampledTurn]) -> None:
        self._engine.post(lambda loop: loop.cache.resume())
        for turn in calls:
            self.chat_format.call_memory.remember(turn)

    def close(self) -> None:
        self._engine.close()
        self._follow_ups.shutdown()
        self._request_log.close()

    def _make_room_for_tower(self) -> None:
        context = self.info.context_beside_tower
        if self.info.sees and context and context < self.info.context:
            log.warning("Context cut to the %d tokens that fit beside the vision tower", context)
            self.chat_format.context = context
            self.info = replace(self.info, context=context)

    def _with_defaults(self, chat: Chat) -> ChatRequest:
        request = self._defaults.resolve(ChatRequest(chat))
        assert isinstance(request, ChatRequest)
        return request

    def _prompt(self, request: ChatRequest | CompletionRequest) -> Prompt:
        if isinstance(request, ChatRequest):
            if request.context is None:
                return self.chat_format.prompt(request.chat)
            self._free_tokens(len(request.context), "context")
            return prompt_after(self.chat_format, request.context, request.chat)
        if isinstance(request.prompt, Infill):
            return self.chat_format.infill_prompt(request.prompt)
        if not request.prompt:
            raise RequestError("prompt is empty", "prompt")
        if isinstance(request.prompt, str):
            return self.chat_format.raw_prompt(request.prompt)
        return self.chat_format.token_prompt(request.prompt)

    def _free_tokens(self, used: int, field: str) -> int:
        """What is left of the context. Raises ContextOverflowError if nothing is."""
        if used >= self.info.context:
            raise ContextOverflowError(used, self.info.context - 1, field)
        return self.info.context - used

    def _queue_follow_up(self, turn: Turn) -> None:
        with suppress(RuntimeError):  # The service has closed.
            self._follow_ups.submit(self._follow_up, turn)

    def _follow_up(self, turn: Turn) -> None:
        try:
            self._predict_next_turn(turn)
            if not turn.tickets[0].sequence.is_warm:  # Its user has not sent that text yet.
                self._request_log.record(turn)
        except Exception:
            log.exception("Could not follow up on a request")
        turn.forget()

    def _predict_next_turn(self, turn: Turn) -> None:
        """Of several choices the client will keep one, and the first is the best guess."""
        chat, ending = turn.prompt.chat, turn.endings[0]
        if chat is None or not isinstance(ending, Finished):
            return
        choice = turn.choices[0]
        if choice.cancelled or not (choice.parser.completed and ending.usage.completion_tokens):
            return
        prefix = self.chat_format.next_prefix(chat, ending.message)
        if prefix is not None and len(prefix.tokens) < self.info.context:
            was_cut = ending.reason == "length"
            self._engine.prefetch(
                turn.tickets[0], prefix.model_input(), prefix.marks, keeps_reply=was_cut
            )
