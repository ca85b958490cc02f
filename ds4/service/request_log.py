"""One log line for each request, and the trace file. Only the trace holds users' text."""

import json
import logging
import os
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import starmap
from pathlib import Path
from typing import Any

from ds4.cache.messages import Resume
from ds4.chat.format import ChatFormat
from ds4.chat.prompt.plan import Prompt
from ds4.errors import os_errors
from ds4.service.choice import Choice
from ds4.service.events import Failed, Finished
from ds4.service.turn import Turn

log = logging.getLogger(__name__)

TRACE_VERSION = 1


class RequestLog:
    def __init__(self, chats: ChatFormat, trace: Path | None) -> None:
        self._chats = chats
        self._trace = None if trace is None else _Trace(trace)

    def record(self, turn: Turn) -> None:
        number = turn.tickets[0].sequence.number
        endings = [(choice, turn.endings[choice.index]) for choice in turn.choices]
        resume = turn.choices[0].resume
        differing = self._differing_message(turn.prompt, resume)
        results = "; ".join(starmap(_result, endings))
        log.info(
            "Request %d: %s; %s", number, _cache_summary(turn.prompt, resume, differing), results
        )
        if self._trace is not None:
            record = {
                "version": TRACE_VERSION,
                "time": datetime.now(UTC).isoformat(),
                "request": number,
                "prompt": turn.prompt.text,
                "prompt_tokens": len(turn.prompt.tokens),
                "marks": turn.prompt.marks,
                "differing_message": differing,
                "choices": list(starmap(_traced, endings)),
            }
            self._trace.append(record)

    def close(self) -> None:
        if self._trace is not None:
            self._trace.close()

    def _differing_message(self, prompt: Prompt, resume: Resume | None) -> int | None:
        diverged = resume.diverged if resume else None
        if prompt.chat is None or diverged is None or diverged >= len(prompt.tokens):
            return None
        return self._chats.message_at(prompt.chat, diverged)


class _Trace:
    """A file of JSON lines that only its owner can read. It holds whole lines only."""

    def __init__(self, path: Path) -> None:
        self._path, self._failing = path, False
        with os_errors("write the trace to", path):
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        # Unbuffered, so that no failed write is left to fail again at exit.
        self._file = os.fdopen(descriptor, "ab", buffering=0)

    def append(self, record: dict[str, Any]) -> None:
        """Leaves the record out if it cannot be written, and warns once until one can be."""
        line, written = f"{json.dumps(record)}\n".encode(), 0
        try:
            while written < len(line):
                written += self._file.write(line[written:])
            self._failing = False
        except OSError as error:
            if written:
                with suppress(OSError):
                    self._file.truncate(self._file.tell() - written)
            if not self._failing:
                log.warning("Cannot write the trace to %s: %s", self._path, error.strerror)
            self._failing = True

    def close(self) -> None:
        self._file.close()


def _cache_summary(prompt: Prompt, resume: Resume | None, differing: int | None) -> str:
    summary = f"{len(prompt.tokens)} prompt tokens"
    if resume is None:
        return f"{summary}, never started"
    summary += f", {resume.cached} cached ({resume.source})" if resume.cached else ", none cached"
    if resume.diverged is None or resume.diverged == len(prompt.tokens):
        return summary
    summary += f", first difference at token {resume.diverged}"
    if prompt.chat is not None and differing is not None:
        summary += f" in message {differing} ({prompt.chat.messages[differing].role})"
    return summary


def _result(choice: Choice, ending: Finished | Failed) -> str:
    if isinstance(ending, Failed):
        return f"failed ({type(ending.error).__name__})"
    generated, timings = ending.usage.completion_tokens, ending.timings
    result = f"{generated} generated, {'cancelled' if choice.cancelled else ending.reason}"
    if generated:
        result += f", first token in {(timings.queue_seconds + timings.prefill_seconds):.2f} s"
    if generated > 1 and timings.decode_seconds:
        result += f", {(generated - 1) / timings.decode_seconds:.1f} tok/s"
    return result


def _traced(choice: Choice, ending: Finished | Failed) -> dict[str, Any]:
    cache = asdict(choice.resume) if choice.resume else None
    if isinstance(ending, Failed):
        return {"cache": cache, "finish": "error", "error": str(ending.error)}
    return {
        "cache": cache,
        "finish": "cancelled" if choice.cancelled else ending.reason,
        "output": asdict(ending.message),
        "usage": asdict(ending.usage),
        "timings": asdict(ending.timings),
    }
