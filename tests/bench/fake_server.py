"""A small OpenAI-compatible server with one fault at a time. A token is a word."""

import contextlib
import json
import random
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HEAD = ["system"] * 12


@dataclass(kw_only=True)
class Behavior:
    token_seconds: float = 0.002
    words_per_chunk: int = 1
    capital: str = "It is Paris."
    thinks: str = "when asked"
    """Or "always", or "never"."""
    queues: bool = False
    chat_stall_seconds: float = 0
    replays: bool = False
    """Skips the wait for a reply that it has given before."""
    same_story: bool = False
    loops: bool = False
    timings: dict | None = None
    claims_cached: bool = False
    reports_cache: bool = True
    tools: str = "listed"
    """Or "dropped", or "refused"."""
    streams_usage: bool = True
    strict: bool = False
    """Needs a model's name, and refuses fields that OpenAI's API lacks."""
    api_key: str | None = None
    model: str = "fake-model"
    gpu_bytes: int | None = None
    sabotage: object = None
    """Given the handler and the body. If it returns true, it has answered."""


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        behavior = self.server.behavior
        if self.path == "/health":
            self.reply(200, {"memory": {"gpu_bytes": behavior.gpu_bytes}})
        else:
            self.reply(200, {"data": [{"id": behavior.model}]})

    def do_POST(self):
        behavior = self.server.behavior
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        with contextlib.suppress(ConnectionError):
            if behavior.api_key and self.headers["Authorization"] != f"Bearer {behavior.api_key}":
                self.reply(401, {"error": {"message": "wrong key"}})
            elif behavior.strict and ("model" not in body or "chat_template_kwargs" in body):
                self.reply(400, {"error": {"message": "unrecognized request"}})
            elif behavior.tools == "refused" and "tools" in body:
                self.reply(500, {"error": {"message": "tools need --jinja"}})
            elif not (behavior.sabotage and behavior.sabotage(self, body)):
                with self.server.turn if behavior.queues else contextlib.nullcontext():
                    self.generate(body, behavior)

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode() if isinstance(body, str) else json.dumps(body).encode())
        return True

    def event(self, **chunk):
        self.wfile.write(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode())

    def generate(self, body, behavior):
        chat = "messages" in body
        text = " ".join(m["content"] for m in body["messages"]) if chat else body["prompt"]
        tools = json.dumps(body["tools"]) if "tools" in body and behavior.tools == "listed" else ""
        prompt = HEAD * chat + tools.split() + text.split()
        pieces, finish = script(text, body, behavior)
        known = behavior.replays and pieces in self.server.replies
        self.server.replies.append(pieces)
        cached = max((shared(prompt, earlier) for earlier in self.server.prompts), default=0)
        self.server.prompts.append(prompt + [word.strip() for _, word in pieces])
        usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": len(pieces),
            "prompt_tokens_details": {
                "cached_tokens": len(prompt) - 1 if behavior.claims_cached else cached
            },
        }
        if not behavior.reports_cache:
            del usage["prompt_tokens_details"]
        if not body.get("stream"):
            answer = "".join(word for kind, word in pieces if kind == "content")
            choice = {"message": {"content": answer}, "finish_reason": finish}
            self.reply(200, {"choices": [choice], "usage": usage})
            return
        self.reply(200, ": keep-alive\n\n")
        for start in range(0, len(pieces), behavior.words_per_chunk):
            group = pieces[start : start + behavior.words_per_chunk]
            time.sleep(behavior.token_seconds / (30 if known else 1))
            words = "".join(word for _, word in group)
            self.event(choices=[{"delta": {group[0][0]: words}} if chat else {"text": words}])
        time.sleep(behavior.chat_stall_seconds if chat and "story" in text else 0)
        self.event(choices=[{"delta": {}, "finish_reason": finish}], timings=behavior.timings)
        if behavior.streams_usage:
            self.event(choices=[], usage=usage)
        self.wfile.write(b"data: [DONE]\n\n")


def script(text, body, behavior):
    asked = body.get("chat_template_kwargs", {}).get("enable_thinking")
    thinks = behavior.thinks == "always" or (behavior.thinks == "when asked" and asked)
    chance = random.Random("" if behavior.same_story else text)
    words = [f"w{chance.randrange(10**6)} " for _ in range(body["max_tokens"] + 8)]
    words = words[:2] * len(words) if behavior.loops else words
    pieces = [("reasoning_content", word) for word in words[:4]] if thinks else []
    if "capital of France" in text:
        pieces += [("content", f"{word} ") for word in behavior.capital.split(" ")]
    else:
        pieces += [("content", word) for word in words[4 : None if "story" in text else 12]]
    return pieces[: body["max_tokens"]], "length" if len(pieces) > body["max_tokens"] else "stop"


def shared(a, b):
    pairs = list(zip(a[:-1], b, strict=False))
    return next((i for i, (x, y) in enumerate(pairs) if x != y), len(pairs))


class Server(ThreadingHTTPServer):
    request_queue_size = 32

    def __init__(self, behavior):
        super().__init__(("127.0.0.1", 0), Handler)
        self.behavior = behavior
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.prompts, self.replies = [], [], []
        self.turn = threading.Lock()


@contextlib.contextmanager
def fake_server(**behavior):
    with Server(Behavior(**behavior)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
