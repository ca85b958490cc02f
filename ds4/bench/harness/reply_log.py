"""The record of every request, and the rule for which replies may give a figure."""

from collections import Counter
from pathlib import Path

from ds4.bench.client.exchange import Failure, TimedReply
from ds4.bench.figures import printable
from ds4.bench.report import Finding, Request, Standing

# Two unique prompts may still begin with the same few digits.
CHANCE_TOKENS = 8


class ReplyLog:
    def __init__(self, folder: Path) -> None:
        self.requests: list[Request] = []
        self.suite = "checks"
        self.replays = False
        """Whether the server was seen to generate faster what it had generated before."""
        self._unparsed_file = folder / "unparsed-reply.txt"
        self._phrases: set[tuple[str, ...]] = set()
        self._buffered = 0
        self._looped = 0

    def staleness(self, reply: TimedReply, head_tokens: int, any_drafts: bool) -> str | None:
        """Why a reply to a unique prompt does not count as fresh, if it does not.

        With `any_drafts`, only the cache is judged.
        """
        if (reply.cached_tokens or 0) > head_tokens + CHANCE_TOKENS:
            return "the server had more of the prompt cached than the template's fixed head"
        if any_drafts:
            return None
        if reply.pooled_tokens is not None:
            return "the server drafted from earlier requests" if reply.pooled_tokens else None
        phrases = reply.phrases
        known = 2 * len(self._phrases.intersection(phrases)) > len(phrases)
        if known and (self.replays or reply.drafted_tokens):
            return "the reply repeats earlier ones, from which the server may have drafted it"
        return None

    def add(self, reply: TimedReply, standing: Standing, problem: str | None = None) -> None:
        self._phrases.update(reply.phrases)
        self._looped += standing == "fresh" and reply.drafted_loop
        # Many servers hold a call back until it is complete, which is no fault of the stream.
        self._buffered += reply.buffered and not reply.calls
        self.requests.append(
            Request(
                suite=self.suite,
                standing=standing,
                problem=problem,
                prompt_tokens=reply.prompt_tokens,
                cached_tokens=reply.cached_tokens,
                completion_tokens=reply.completion_tokens,
                drafted_tokens=reply.drafted_tokens,
                first_token_seconds=round(reply.first_token_seconds, 6),
                last_token_seconds=round(reply.last_at - reply.sent_at, 6),
                total_seconds=round(reply.total_seconds, 6),
            )
        )

    def add_failure(self, failure: Failure) -> None:
        standing: Standing = "unparsed" if failure.kind == "unparsed" else "failed"
        if standing == "unparsed" and not self._problems("unparsed"):
            self._unparsed_file.write_text(failure.body, encoding="utf-8")
        problem = printable(failure.message)
        self.requests.append(Request(suite=self.suite, standing=standing, problem=problem))

    def findings(self) -> list[Finding]:
        leads: dict[Standing, str] = {
            "failed": "failed, and gave no figure",
            "stale": "did not count as fresh, and gave no figure",
            "unparsed": "could not be parsed. That is a bug in ds4-bench, not in the server:"
            f" please report it with {self._unparsed_file.name}, which holds the first",
        }
        found = []
        for standing, lead in leads.items():
            if problems := self._problems(standing):
                causes = "; ".join(f"{text} ({n}×)" for text, n in problems.most_common(3))
                share = f"{problems.total()} of {len(self.requests)} requests"
                found.append(Finding(code=standing, text=f"{share} {lead}. Cause: {causes}."))
        if self._buffered:
            text = (
                f"{self._buffered} of the replies came in too few pieces to be timed, and gave no"
                " decode rate. The server, or a proxy before it, may be holding the stream back."
            )
            found.append(Finding(code="buffered", text=text))
        if self._looped:
            text = (
                f"In {self._looped} of the fresh replies the model repeated itself and the server"
                " drafted the repetition. The figures that this inflated are marked."
            )
            found.append(Finding(code="looped", text=text))
        return found

    def _problems(self, standing: Standing) -> Counter[str | None]:
        return Counter(each.problem for each in self.requests if each.standing == standing)
