"""Timings and log-probabilities, in the forms that several APIs share."""

from ds4.server.http.wire import Json
from ds4.service.events import Candidate, Finished, Output, Scored

# JSON has no -Infinity. This is what OpenAI reports for an impossible token.
_LOWEST_LOGPROB = -9999.0


def timings(finished: Finished) -> Json:
    """Under llama-server's names."""
    usage, times, drafts = finished.usage, finished.timings, finished.drafts
    computed = usage.prompt_tokens - usage.cached_tokens
    # The first token comes out of prefill, so the decode time covers one fewer.
    decoded = usage.completion_tokens - 1
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": computed,
        **_speed("prompt", computed, times.prefill_seconds),
        "predicted_n": usage.completion_tokens,
        **_speed("predicted", decoded, times.decode_seconds),
        "draft_n": drafts.drafted,
        "draft_n_accepted": drafts.accepted,
        "draft_n_pooled": drafts.pooled,
        "draft_n_pooled_accepted": drafts.pooled_accepted,
        "decode_rounds": drafts.rounds,
        "mean_acceptance_length": 1 + drafts.accepted / drafts.rounds if drafts.rounds else 0.0,
    }


def timings_so_far(output: Output) -> Json:
    """Those of `timings` that change while a reply runs."""
    tokens = output.generated_tokens
    return {"predicted_n": tokens, **_speed("predicted", tokens - 1, output.decode_seconds)}


def _speed(phase: str, tokens: int, seconds: float) -> Json:
    measured = tokens > 0 and seconds > 0
    return {
        f"{phase}_ms": seconds * 1000,
        f"{phase}_per_token_ms": seconds * 1000 / tokens if measured else 0.0,
        f"{phase}_per_second": tokens / seconds if measured else 0.0,
    }


def logprob(candidate: Candidate) -> float:
    return candidate.logprob if candidate.logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def token_logprobs(scored: Scored) -> Json:
    return {**_candidate(scored.token), "top_logprobs": [_candidate(top) for top in scored.top]}


def _candidate(candidate: Candidate) -> Json:
    return {
        "token": candidate.data.decode(errors="replace"),
        "logprob": logprob(candidate),
        "bytes": list(candidate.data),
    }
