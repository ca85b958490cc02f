"""The formats that ds4 reads itself. A template's is the one it writes a call in."""

from dataclasses import replace

from ds4.chat.tools.base import CallFormat
from ds4.chat.tools.gemma import GemmaCalls
from ds4.chat.tools.headed import HarmonyCalls, HeadedCalls, KimiCalls, MistralCalls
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
_GLM = [
    TaggedCalls(
        open="<tool_call>",
        close="</tool_call>",
        separator=gap,
        key_open="<arg_key>",
        key_close="</arg_key>",
        value_open="<arg_value>",
        value_close="</arg_value>",
        gap=gap,
    )
    for gap in ("", "\n")
]
_DSML = [
    TaggedCalls(
        section_open=f"<｜DSML｜{section}>\n",
        section_close=f"</｜DSML｜{section}>",
        open='<｜DSML｜invoke name="',
        close="</｜DSML｜invoke>\n",
        name_close='">',
        key_open='<｜DSML｜parameter name="',
        value_close="</｜DSML｜parameter>",
        gap="\n",
    )
    for section in ("function_calls", "tool_calls")
]
_DEEPSEEK_V31 = HeadedCalls(
    section_open="<｜tool▁calls▁begin｜>",
    section_close="<｜tool▁calls▁end｜>",
    open="<｜tool▁call▁begin｜>",
    close="<｜tool▁call▁end｜>",
    head_end="<｜tool▁sep｜>",
)
_DEEPSEEK_R1 = replace(
    _DEEPSEEK_V31,
    close="\n```<｜tool▁call▁end｜>",
    separator="\n",
    before_name="function<｜tool▁sep｜>",
    head_end="\n```json\n",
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

FORMATS: tuple[CallFormat, ...] = (
    HERMES,
    QWEN_XML,
    *_GLM,
    *_DSML,
    _DEEPSEEK_V31,
    _DEEPSEEK_R1,
    _KIMI,
    *_MISTRAL,
    _GEMMA,
    LFM2,
    _HARMONY,
    _LLAMA,
)
