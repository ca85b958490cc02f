"""Every format's calls as text, and a reader of replies that are given as text."""

import importlib
import json
from dataclasses import replace
from functools import cache

from ds4.chat.conversation import Message, Tool
from ds4.chat.tokenizer import CallParser
from ds4.chat.tools.gemma import GemmaCalls
from ds4.chat.tools.known import LFM2
from ds4.chat.tools.library import LibraryCalls
from ds4.chat.tools.objects import ObjectCalls
from scripts.template_sweep.vocabulary import model_for
from tests.chat.replies import ask, call, feed, without_ids, written
from tests.chat.test_discovery import INVENTED, invented
from tests.chat.vendors import CALLERS, vendor
from tests.support.templates import vendor_template

RUN = Tool(
    "run",
    "Runs a command.",
    {
        "type": "object",
        "properties": {
            "cmd": {"type": "string"},
            "n": {"type": "integer"},
            "paths": {"type": "array", "items": {"type": "string"}},
            "env": {"type": "object", "properties": {"home": {"type": "string"}}},
            "stdin": {"type": "string"},
        },
        "required": ["cmd"],
    },
)
CHAT = ask(tools=(RUN,))


def _bare(value):
    return value if isinstance(value, str) else json.dumps(value)


def _tags(pattern):
    return lambda each: "".join(pattern.format(key, _bare(value)) for key, value in each.items())


def _kimi_k3(each):
    def argument(key, value):
        kind = "string" if isinstance(value, str) else "object"
        tag = f'<|open|>argument key="{key}" type="{kind}"<|sep|>'
        return f"{tag}{_bare(value)}<|close|>argument<|sep|>"

    body = "".join(argument(*item) for item in each.items())
    return f'<|open|>call tool="run" index="1"<|sep|>{body}<|close|>call<|sep|>'


_MINIMAX = _tags('<parameter name="{}">{}</parameter>\n')
_LONGCAT = _tags(
    "<longcat_arg_key>{}</longcat_arg_key>\n<longcat_arg_value>{}</longcat_arg_value>\n"
)
_ESCAPED = GemmaCalls(open="<start_function_call>", close="<end_function_call>", quote="<escape>")
_LISTED = {"open": "", "separator": ", ", "section_open": "<calls>[", "section_close": "]</calls>"}
_WITHOUT_TEMPLATE = {
    "python": (LFM2, lambda each: f"run({LFM2.write_arguments(each)})"),
    "function-gemma": (_ESCAPED, lambda each: f"call:run{_ESCAPED.notation.write(each)}"),
    "json-list": (
        ObjectCalls(**_LISTED, name_key="tool_name", arguments_key="parameters"),
        lambda each: json.dumps({"tool_call_id": "0", "tool_name": "run", "parameters": each}),
    ),
    "name-as-key": (ObjectCalls(**_LISTED, name_key=""), lambda each: json.dumps({"run": each})),
    "mlx-lm json": ("json_tools", lambda each: json.dumps({"name": "run", "arguments": each})),
    "mlx-lm minimax": ("minimax_m2", lambda each: f'<invoke name="run">{_MINIMAX(each)}</invoke>'),
    "mlx-lm longcat": ("longcat", lambda each: f"run\n{_LONGCAT(each)}"),
    "mlx-lm kimi": ("kimi_k3", _kimi_k3),
}
"""A format, or the name of one of mlx-lm's parsers, and how it writes one call."""
_ALIKE = ("qwen3-coder", "smollm3", "v3.2", "ministral")
"""These have the format of another model, or nearly."""
FORMATS = [name for name in (*CALLERS, *_WITHOUT_TEMPLATE) if name not in _ALIKE]
_VENDORS_OWN = [
    "Apertus-8B-Instruct",
    "Apriel-1.6-15b-Thinker-fixed",
    "Cohere2MoE",
    "GigaChat3.1-10B-A1.8B",
    "LFM2.5-Instruct",
    "fireworks-ai-llama-3-firefunction-v2",
    "meetkai-functionary-medium-v3.1",
    "mistralai-Mistral-Nemo-Instruct-2407",
]
LEARNED = {name: invented(*parts) for name, parts in INVENTED.items()} | {
    name: template for name in _VENDORS_OWN if (template := vendor_template(name))
}
"""Templates whose format ds4 has to learn."""
STREAMING = [name for name in FORMATS if not name.startswith("mlx-lm")]


class Reader:
    """Reads the replies to one prompt. `plan` overrides fields of the prompt's plan."""

    def __init__(self, model, chat=CHAT, **plan):
        self.model = model
        prompt = model.format.prompt(chat)
        self.plan = replace(prompt.plan, **plan)
        self.prompt = replace(prompt, plan=self.plan)

    def __call__(self, text, *, ended=True):
        """The message, which must be the same for the whole text and for single characters."""
        whole, spelled = (self.read(pieces, ended) for pieces in ([text], list(text)))
        assert without_ids(whole) == without_ids(spelled), text
        return whole

    def read(self, pieces, ended=True):
        parser = self.model.format.parser(self.prompt, ())
        self.model.tokenizer.token_bytes = lambda index: pieces[index].encode()
        try:
            return feed(parser, range(len(pieces)), ended=ended)
        finally:
            del self.model.tokenizer.token_bytes


@cache
def _model(name):
    return model_for(LEARNED[name]) if name in LEARNED else vendor(name)


@cache
def reader(name, start="fresh"):
    """Reads the replies of a model whose thought is over, or with "thinking" is open."""
    if name not in _WITHOUT_TEMPLATE:
        return Reader(_model(name), start=start)
    format = _WITHOUT_TEMPLATE[name][0]
    if isinstance(format, str):
        module = importlib.import_module(f"mlx_lm.tool_parsers.{format}")
        parser = CallParser(module.tool_call_start, module.tool_call_end, module.parse_tool_call)
        format = LibraryCalls.around(parser)
    return Reader(vendor("qwen3"), start=start, calls=format)


def calls_text(name, *arguments):
    """Calls of `run` as the format writes them, without the thought before them."""
    if name in _WITHOUT_TEMPLATE:
        format, write = reader(name).plan.calls, _WITHOUT_TEMPLATE[name][1]
        calls = format.separator.join(
            format.open + write(each) + format.close for each in arguments
        )
        return format.section_open + calls + format.section_close
    model = _model(name)
    calls = tuple(call("run", f"call_abcdefgh{n}", **each) for n, each in enumerate(arguments))
    text = written(model, CHAT, Message("assistant", "", "Hm", calls))
    style = model.format.thinker.style
    thought, closed, rest = text.partition(style.close) if style else ("", "", "")
    return rest.lstrip("\n") if closed and ("Hm" in thought or not thought) else text


def outcome(message):
    """The text, and the arguments of each call, which must be of `run` and valid JSON."""

    def refuse(constant):
        raise ValueError(constant)

    assert all(each.name == "run" for each in message.tool_calls), message
    calls = [json.loads(each.arguments, parse_constant=refuse) for each in message.tool_calls]
    return message.content, calls
