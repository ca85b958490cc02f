"""Compiles Metal text to a shared library, with the clang and linker of the ziglang wheel."""

import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

RUNS_HERE = (sys.platform, platform.machine()) == ("linux", "x86_64")
HERE = Path(__file__).parent
CACHE = HERE.parents[2] / ".pytest_cache" / "metal_emulator"

_COMMON = ["-nostdinc", "-fPIC", "-mf16c", "-fno-stack-protector"]
_CPP = ["-std=c++17", "-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing"]
_METAL = [
    # The IR is left unoptimised, so that each access in the text is still there to be checked.
    *("-O1", "-Xclang", "-disable-llvm-passes", "-S", "-emit-llvm", "-gline-tables-only"),
    # Metal has no doubles, and rounds after each operation on 16-bit floats.
    *("-Xclang", "-cl-single-precision-constant", "-ffp-contract=off"),
    *("-Xclang", "-ffloat16-excess-precision=none", "-Xclang", "-fbfloat16-excess-precision=none"),
    # A local that is read before it is set holds NaN.
    "-ftrivial-auto-var-init=pattern",
    "-fsanitize=array-bounds,integer-divide-by-zero,signed-integer-overflow",
    "-fsanitize-minimal-runtime",
    *("-flax-vector-conversions=none", "-Werror=vla", "-Werror=return-type"),
    *("-Wimplicit-float-conversion", "-Wno-duplicate-decl-specifier"),
    *("-include", HERE / "metal_stdlib.h"),
]
_REFUSED_IN_IR = {
    r"addrspacecast": "Metal cannot cast between address spaces",
    r"@llvm\.mem\w+\S*\.p[123]": "the emulator cannot copy structs outside thread memory",
    r"= bitcast <\d+ x \w+> \S+ to <|= sext <\d+ x i1>": (
        "the emulator cannot compare vectors, or convert them other than as float4(v)"
    ),
}
_ACCESS = re.compile(
    r"^  (?:%\S+ = load|(?P<store>store)) (?:<(?P<count>\d+) x )?(?P<type>\w+).*?"
    r", ptr addrspace\((?P<space>\d)\) (?P<pointer>[%@][\w.]+), align (?P<align>\d+)"
    r"(?:.*!dbg (?P<place>!\d+))?.*$",
    re.MULTILINE,
)
_BYTES = {"i8": 1, "i16": 2, "half": 2, "bfloat": 2, "i32": 4, "float": 4, "i64": 8}


class KernelError(RuntimeError):
    """The kernel did not compile, or did something that is undefined on a GPU."""


@functools.cache
def runtime():
    """The scheduler and memory checks, which every kernel links against."""
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)

    def build(folder):
        for name in ("memory", "threads"):
            source = HERE / f"{name}.cpp"
            _zig("clang", *_COMMON, *_CPP, "-O2", "-c", source, "-o", folder / f"{name}.o")

    library = ctypes.CDLL(_shared_library("runtime", build), ctypes.RTLD_GLOBAL)
    library.emu_add_buffer.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_bool]
    library.emu_add_buffer.restype = ctypes.c_void_p
    library.emu_first_unwritten.restype = ctypes.c_long
    library.emu_launch.restype = ctypes.c_char_p
    return library


@functools.cache
def compile_kernel(text):
    """The address of the `entry` function of `text`."""

    def build(folder):
        ir, warnings = _zig("clang", *_COMMON, *_CPP, *_METAL, "-xc++", "-", "-o", "-", text=text)
        if found := re.search(
            r".*implicit conversion.* to '(__bf16|[^']*' \(aka '__bf16)", warnings
        ):
            raise KernelError(f"Metal has no implicit conversion to bfloat\n{found[0]}")
        output = folder / "kernel.o"
        _zig("clang", *_COMMON, "-c", "-xir", "-", "-o", output, text=_instrument(ir))

    runtime()
    return ctypes.CDLL(_shared_library(text, build)).entry


def _instrument(ir):
    """Put a check before each access that has an address space, then erase the address spaces."""
    for pattern, reason in _REFUSED_IN_IR.items():
        if re.search(pattern, ir):
            raise KernelError(reason)
    lines = dict(re.findall(r"^(!\d+) = !DILocation\(line: (\d+)", ir, re.MULTILINE))

    def checked(access):
        size = _BYTES[access["type"]] * int(access["count"] or 1)
        numbers = size, access["align"], access["space"], lines.get(access["place"], 0)
        arguments = ", ".join([f"ptr {access['pointer']}", *(f"i32 {n}" for n in numbers)])
        if not access["store"]:
            return f"  call void @emu_read({arguments})\n{access[0]}"
        return f"  call void @emu_write({arguments})\n{access[0]}\n  call void @emu_wrote()"

    return (
        re.sub(r" ?addrspace\(\d\)", "", _ACCESS.sub(checked, ir))
        + "declare void @emu_read(ptr, i32, i32, i32, i32)\n"
        + "declare void @emu_write(ptr, i32, i32, i32, i32)\n"
        + "declare void @emu_wrote()\n"
    )


def _shared_library(key, build_objects):
    path = CACHE / f"{hashlib.sha256(_own_version() + key.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as name:
            folder = Path(name)
            build_objects(folder)
            _zig("ld.lld", "-shared", *folder.glob("*.o"), "-o", folder / "linked")
            (folder / "linked").replace(path)
    return str(path)


@functools.cache
def _own_version():
    files = sorted([Path(__file__), *HERE.glob("*.h"), *HERE.glob("*.cpp")])
    return importlib.metadata.version("ziglang").encode() + b"".join(map(Path.read_bytes, files))


def _zig(*arguments, text=None):
    zig = Path(importlib.util.find_spec("ziglang").origin).with_name("zig")
    done = subprocess.run([zig, *arguments], input=text, text=True, capture_output=True)
    if done.returncode:
        raise KernelError(done.stderr)
    return done.stdout, done.stderr
