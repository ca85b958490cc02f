"""/metrics: what the event streams and the engine's status say, for Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ds4.server.http.intake import Intake
from ds4.service.events import Event, Failed, Finished, Started
from ds4.service.models.registry import Registry

_WAITS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOKEN_GAPS = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1)

# Each is a field of Status: the metric's name, and what it measures.
_GAUGES = {
    "healthy": ("healthy", "1 while the engine makes progress"),
    "running": ("requests_running", "Requests in the batch"),
    "waiting": ("requests_waiting", "Requests in the queue"),
    "rebuilds_queued": ("rebuilds_queued", "Background prefills in the queue"),
    "checkpoints": ("checkpoints", "Checkpoints in memory"),
    "budget_bytes": ("budget_bytes", "The memory budget"),
    "weight_bytes": ("weight_bytes", "Memory held by weights"),
    "live_bytes": ("live_bytes", "Memory held by running requests"),
    "checkpoint_bytes": ("checkpoint_bytes", "Memory held by checkpoints"),
    "disk_bytes": ("disk_bytes", "Disk space held by checkpoints"),
    "gpu_bytes": ("gpu_bytes", "Memory allocated on the GPU"),
}
_INTAKE_GAUGES = {
    "uploading": "Requests whose body is arriving",
    "waiting": "Requests that wait for a worker thread",
    "preparing": "Requests being parsed, rendered, tokenized or compiled",
    "held_bytes": "The weights of all open requests",
}
_COUNTERS = {
    "forwarded_tokens": "Tokens run through the model",
    "rebuilt_tokens": "Tokens prefilled in the background",
    "rebuilt_tokens_used": "Rebuilt tokens that a request used",
    "rebuilt_tokens_wasted": "Rebuilt tokens that were dropped unused",
}


class Metrics:
    def __init__(self, models: Registry, intake: Intake) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_StatusCollector(models, intake))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"ds4_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, buckets: tuple[float, ...] = _WAITS) -> Histogram:
            return Histogram(f"ds4_{name}_seconds", meaning, buckets=buckets, registry=registry)

        self._replies = counter("replies", "Replies, by how they ended", "outcome")
        self._errors = counter("http_errors", "Responses with a status of 400 or more", "status")
        self._lookups = counter("cache_lookups", "Prompts, by where they resumed from", "source")
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached or not")
        self._cached = counter("cached_tokens", "Prompt tokens that were not computed again")
        self._generated = counter("generated_tokens", "Tokens of finished replies")
        self._reasoning = counter("reasoning_tokens", "Generated tokens that were reasoning")
        self._queue = seconds("queue", "From submission to admission")
        self._first_token = seconds("first_token", "From submission to the first token")
        self._duration = seconds("reply", "From submission to the last token")
        self._token_gap = seconds("token_gap", "A reply's mean time between tokens", _TOKEN_GAPS)

    def observe(self, event: Event) -> None:
        if isinstance(event, Started):
            self._lookups.labels(event.cache_source).inc()
            self._prompt.inc(event.prompt_tokens)
            self._cached.inc(event.cached_tokens)
        elif isinstance(event, Finished):
            self._finish(event)
        elif isinstance(event, Failed):
            self._replies.labels("error").inc()

    def abandon(self, replies: int) -> None:
        self._replies.labels("disconnected").inc(replies)

    def counting_errors(self, app: ASGIApp) -> ASGIApp:
        """Wraps `app`, and counts each of its responses that has an error's status."""

        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_counted(message: Message) -> None:
                if message.get("status", 0) >= 400:
                    self._errors.labels(message["status"]).inc()
                await send(message)

            await app(scope, receive, send_counted)

        return counted

    async def expose(self, request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._registry), media_type=media_type)

    def _finish(self, event: Finished) -> None:
        usage, timings = event.usage, event.timings
        first_token = timings.queue_seconds + timings.prefill_seconds
        self._replies.labels(event.reason).inc()
        self._generated.inc(usage.completion_tokens)
        self._reasoning.inc(usage.reasoning_tokens)
        self._queue.observe(timings.queue_seconds)
        self._first_token.observe(first_token)
        self._duration.observe(first_token + timings.decode_seconds)
        if usage.completion_tokens > 1:
            self._token_gap.observe(timings.decode_seconds / (usage.completion_tokens - 1))


class _StatusCollector(Collector):
    def __init__(self, models: Registry, intake: Intake) -> None:
        self._models, self._intake = models, intake

    def collect(self) -> Iterator[Metric]:
        status = self._models.status()
        for field, (name, meaning) in _GAUGES.items():
            if (value := getattr(status, field)) is not None:
                yield GaugeMetricFamily(f"ds4_{name}", meaning, value)
        loaded = GaugeMetricFamily("ds4_model_loaded", "1 for each loaded model", labels=["model"])
        for listing in self._models.resident():
            loaded.add_metric([listing.model.name], listing.state == "loaded")
        yield loaded
        intake = self._intake.status()
        for field, meaning in _INTAKE_GAUGES.items():
            yield GaugeMetricFamily(f"ds4_intake_{field}", meaning, getattr(intake, field))
        for field, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"ds4_{field}", meaning, getattr(status, field))
