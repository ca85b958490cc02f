"""The call formats that ds4 knows by name."""

from ds4.chat.tools.base import CallFormat
from ds4.chat.tools.gemma import GemmaCalls
from ds4.chat.tools.headed import HarmonyCalls, KimiCalls, MistralCalls
from ds4.chat.tools.objects import BareCalls, ObjectCalls
from ds4.chat.tools.python import PythonCalls
from ds4.chat.tools.tagged import TaggedCalls

HERMES = ObjectCalls(
    open="<tool_call>\n", close="\n</tool_call>", separator="\n", arguments_key="arguments"
)
_LLAMA = BareCalls(open="", inline=False, arguments_key="parameters")
QWEN_XML = TaggedCalls(
    open="<tool_call>\n",
    close="</function>\n</tool_call>",
    separator="\n",
    name_open="<function=",
    name_close=">",
    key_open="<parameter=",
    key_close=">",
    value_close="</parameter>",
    gap="\n",
    padding="\n",
)
_KIMI = KimiCalls(
    section_open="<|tool_calls_section_begin|>",
    section_close="<|tool_calls_section_end|>",
    open="<|tool_call_begin|>",
    close="<|tool_call_end|>",
    before_name="functions.",
    head_end="<|tool_call_argument_begin|>",
)
_MISTRAL = [
    MistralCalls(open="[TOOL_CALLS]", head_end="[ARGS]", id_marker=marker)
    for marker in ("", "[CALL_ID]")
]
_GEMMA = GemmaCalls(open="<|tool_call>", close="<tool_call|>")
LFM2 = PythonCalls(
    section_open="<|tool_call_start|>[",
    section_close="]<|tool_call_end|>",
    open="",
    separator=", ",
)
_HARMONY = HarmonyCalls(
    open=" to=functions.", head_end="<|channel|>commentary json<|message|>", inline=False
)

FORMATS: tuple[CallFormat, ...] = (_KIMI, *_MISTRAL, _GEMMA, _HARMONY, _LLAMA)
"""The formats with rules that a rendering does not show. Any other is learned from its template."""
