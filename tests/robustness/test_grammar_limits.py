"""A request's grammars have limits, and no more are compiled once its client has left."""

import threading

import pytest

from ds4.chat.grammar import compiler, limits, rules
from ds4.server import run
from ds4.server.http.access import Access
from ds4.server.listening import listen
from ds4.service.models.registry import Registry
from tests.server.deployment import HELLO, assert_refused, deploy, raw_request, wait_until

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


@pytest.fixture(scope="module")
def served(tiny_model):
    with deploy(tiny_model(), context=100_000, think=False) as deployment:
        yield deployment


@pytest.fixture
def compiled(monkeypatch):
    """The grammars that llguidance is given. Each is held up until `compiled.proceed` is set."""

    class Given(list):
        proceed = threading.Event()

    given, matcher = Given(), compiler.LLMatcher
    given.proceed.set()

    def noting(function, position):
        def noted(*arguments, **options):
            given.append(arguments[position])
            given.proceed.wait()
            return function(*arguments, **options)

        return noted

    stand_in = noting(matcher, 1)
    stand_in.validate_grammar = noting(matcher.validate_grammar, 0)
    monkeypatch.setattr(compiler, "LLMatcher", stand_in)
    monkeypatch.setattr(rules, "LLMatcher", stand_in)
    yield given
    given.proceed.set()


def optional(count, prefix="p"):
    properties = {f"{prefix}{number}": {"type": "null"} for number in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def answering(path, schema):
    form = {"type": "json_schema", "name": "form", "schema": schema}
    return {
        CHAT: {"response_format": {"type": "json_schema", "json_schema": form}},
        RESPONSES: {"text": {"format": form}},
        MESSAGES: {"output_config": {"format": form}},
        "/api/chat": {"format": schema},
    }[path]


def tools(*schemas, strict=True):
    functions = (
        {"name": f"tool{number}", "parameters": schema, "strict": strict}
        for number, schema in enumerate(schemas)
    )
    return [{"type": "function", "function": function} for function in functions]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, "/api/chat"])
def test_six_thousand_optional_properties_are_refused_uncompiled(served, compiled, path):
    schema = {"type": "array", "items": optional(6000)}
    message = assert_refused(served.send(path, **answering(path, schema)), 400)
    assert "6000 optional properties, and at most 1000" in message
    assert not compiled


def test_an_object_at_the_limit_is_enforced(served):
    schema = optional(limits.MAX_OPTIONAL_PROPERTIES) | {"minProperties": 0}
    bias = {str(ord("}")): -100}
    reply = served.post(CHAT, max_tokens=24, logit_bias=bias, **answering(CHAT, schema))
    assert reply["choices"][0]["message"]["content"].lstrip().startswith('{"p')


def test_required_properties_are_not_optional(served, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPTIONAL_PROPERTIES", 3)
    schema = optional(5) | {"required": ["p0", "p1"]}
    assert served.send(CHAT, max_tokens=1, **answering(CHAT, schema)).status_code == 200


def test_the_schemas_of_one_request_share_a_limit(served, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SUBSCHEMAS", 12)
    assert served.send(CHAT, max_tokens=1, tools=tools(*[optional(3)] * 3)).status_code == 200
    message = assert_refused(served.send(CHAT, tools=tools(*[optional(3)] * 4)), 400)
    assert "'tool3'" in message
    assert "over 12 subschemas" in message


def test_a_forced_tool_that_is_not_strict_takes_any_arguments_instead(
    served, compiled, monkeypatch
):
    monkeypatch.setattr(limits, "MAX_OPTIONAL_PROPERTIES", 3)
    loose = tools(optional(4, "unenforced"), strict=False)
    served.post(CHAT, max_tokens=1, tools=loose, tool_choice="required")
    assert compiled
    assert not any("unenforced" in grammar for grammar in compiled)


def test_long_grammars_are_refused_uncompiled(served, compiled):
    schema = {"enum": [f"{number:0100}" for number in range(20_000)]}
    assert "2000000 characters" in assert_refused(served.send(CHAT, **answering(CHAT, schema)), 400)
    grammar = {"type": "grammar", "syntax": "regex", "definition": "a" * 100_001}
    with deploy(served.model, context=200_000) as wide:
        custom = [{"type": "custom", "name": "long", "format": grammar}]
        assert "100000 characters" in assert_refused(wide.send(RESPONSES, tools=custom), 400)
    assert not compiled


def test_compiling_ends_with_the_grammar_that_the_client_left_in(served, compiled):
    compiled.proceed.clear()
    body = {"messages": HELLO, "tools": tools(*(optional(2, f"left{n}") for n in range(6)))}
    with raw_request(served.url, CHAT, body):
        wait_until(lambda: compiled)
        assert served.http.get("/health").json()["intake"]["preparing"] == 1
        assert served.send(CHAT).status_code == 200
    wait_until(lambda: served.metrics().get("ds4_http_errors_total:499"))
    compiled.proceed.set()
    wait_until(lambda: not served.http.get("/health").json()["intake"]["held_bytes"])
    assert len(compiled) == 1


def test_the_token_trie_is_built_before_the_server_runs(tiny_model, monkeypatch):
    built, vocabulary, built_at_start = [], compiler.Vocabulary, []
    monkeypatch.setattr(
        compiler, "Vocabulary", lambda *given: built.append(1) or vocabulary(*given)
    )
    with deploy(tiny_model()) as deployment, listen("127.0.0.1", 0) as sock:
        with monkeypatch.context() as patch:
            patch.setattr(run.Server, "run", lambda *_: built_at_start.extend(built))
            patch.setattr(run.gc, "freeze", lambda: None)
            patch.setattr(run.sys, "setswitchinterval", lambda _: None)
            run.serve(Registry.of(deployment.service), sock, Access())
        deployment.post(CHAT, max_tokens=1, **answering(CHAT, optional(1)))
    assert built_at_start == built == [1]
