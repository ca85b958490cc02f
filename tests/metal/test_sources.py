"""Rules of Apple's compiler that the emulator does not enforce, checked on the text."""

import functools
import re
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest

from ds4.metal.library import BODY_MARK, FOLDER

SPACES = r"device|constant|threadgroup|thread"
TYPE = r"(?:T|void|bool|float4?|u?int4?|u?int8_t|ushort|size_t|auto|vec<T, 4>)"
FUNCTION = re.compile(rf"\b{TYPE} (\w+)\(([^()]*)\)([\w ]*)\{{")
RESERVED = "kernel|vertex|fragment|half|sampler|texture|patch|mesh|object|stage_in|main"
FORBIDDEN = r"\b(?:virtual|dynamic_cast|typeid|throw|try|register|long long|std::|static )|\]\s*\("


def without_comments(text):
    return re.sub(r"//.*", "", text)


def block_after(text, start):
    depth, end = 1, start
    while depth:
        depth += {"{": 1, "}": -1}.get(text[end], 0)
        end += 1
    return text[start:end]


def faults(text):
    helpers, _, body = text.partition(BODY_MARK)
    helpers, code = without_comments(helpers), without_comments(helpers + body)
    functions = list(FUNCTION.finditer(helpers))
    outside = re.sub(r"namespace ds4 \{.*\}|template <.*?>", "", helpers, flags=re.DOTALL)
    checks = {
        "not ASCII": not text.isascii(),
        "a helper outside the namespace, which could clash with Metal's": outside.strip(),
        "a variable at program scope": re.search(rf"^(const\w* )*{TYPE} \w+ *[=;[]", helpers, re.M),
        "threadgroup memory in a helper": re.search(r"threadgroup \w+ \w+ *[;[]", helpers),
        "a pointer or reference with no address space": any(
            not found[1] for found in re.finditer(rf"(?:({SPACES}) )?\b{TYPE}[*&]", code)
        ),
        "a method with no address space": any(
            helpers[: found.start()].endswith("\n  ") and "thread" not in found[3]
            for found in functions
        ),
        "a call to itself or to a later helper, which could recurse": any(
            re.search(rf"\b{later[1]}(<.*?>)?\(", block_after(helpers, found.end()))
            for index, found in enumerate(functions)
            for later in functions[index:]
        ),
        "a reserved word": re.search(rf"\b({RESERVED})\b", code),
        "C++ that Metal lacks": re.search(FORBIDDEN, code),
    }
    return [fault for fault, found in checks.items() if found]


@functools.cache
def shipped_text():
    """The Metal that MLX and mlx-lm ship, and that Apple's compiler is known to accept."""
    headers = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels"
    files = [*headers.rglob("*.h"), *Path(mlx_lm.__file__).parent.glob("kernels/*.py")]
    return "\n".join(file.read_text("utf-8") for file in files)


SOURCES = sorted(FOLDER.glob("*.metal"))


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_sources_keep_the_rules(path):
    assert faults(path.read_text()) == []


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_sources_call_only_what_shipped_kernels_call(path):
    code = without_comments(path.read_text())
    own = {found[1] for found in FUNCTION.finditer(code + (FOLDER / "common.metal").read_text())}
    calls = set(re.findall(r"([\w:]+(?:<\w+>)?)\(", code))
    foreign = {call for call in calls if re.sub(r"^ds4::|<.*", "", call) not in own}
    assert foreign
    assert {call for call in foreign if f"{call}(" not in shipped_text()} == set()


@pytest.mark.parametrize(
    ("helpers", "body", "fault"),
    [
        ("", "// é", "ASCII"),
        ("inline float mix(float x) { return x; }", "", "outside the namespace"),
        ("namespace ds4 {\nconstexpr int N = 4;\n}", "", "program scope"),
        ("namespace ds4 {\nvoid f() { threadgroup float a[4]; }\n}", "", "in a helper"),
        ("namespace ds4 {\nvoid f(float& x) {}\n}", "", "no address space"),
        ("", "float a[4]; float* p = a;", "no address space"),
        ("namespace ds4 {\nstruct S {\n  int f() const { return 1; }\n};\n}", "", "a method"),
        ("namespace ds4 {\nint f(int n) { return n ? f(n - 1) : 0; }\n}", "", "recurse"),
        ("", "int half = 2;", "reserved"),
        ("", "auto f = [&](int x) { return x; };", "Metal lacks"),
    ],
)
def test_each_rule_notices_its_fault(helpers, body, fault):
    (found,) = faults(f"{helpers}\n{BODY_MARK}{body}")
    assert fault in found
