"""Chooses the ops for this machine."""

import logging
import pkgutil
import sys

import mlx.core as mx

from ds4.errors import Ds4Error
from ds4.kernels.cpu.build import BuildError
from ds4.kernels.cpu.check import check_kernels
from ds4.kernels.cpu.machine import instruction_sets, usable_cores
from ds4.kernels.cpu.ops import CpuOps
from ds4.kernels.metal.ops import MetalOps, UncheckedMetalOps
from ds4.kernels.ops import Ops
from ds4.mac_settings import VARIABLE, MacSettings, has_metal, mac_settings
from ds4.metal.library import Library
from ds4.settings import Settings

log = logging.getLogger(__name__)


def select_ops(settings: Settings) -> Ops:
    if settings.kernels == "off":
        return _stock("custom kernels are turned off")
    if has_metal():
        log.info("Kernels: Metal, where they match and beat stock ops on this Mac")
        return MetalOps(Library(mx.fast.metal_kernel))
    if mac_settings() is MacSettings.METAL:
        return _emulated_ops()
    if sys.platform == "linux" and mx.default_device() == mx.cpu:
        return _cpu_ops(settings.threads or usable_cores())
    return _stock("there are no custom kernels for this device")


def _emulated_ops() -> Ops:
    try:
        build = pkgutil.resolve_name("tests.metal.emulator:metal_kernel")
    except ImportError as error:
        raise Ds4Error(
            f"{VARIABLE}=metal needs the Metal emulator, so set PYTHONPATH to a checkout of ds4 "
            f"with its development dependencies ({error})"
        ) from error
    log.info("Kernels: Metal in the emulator, all kept")
    return UncheckedMetalOps(Library(build))


def _cpu_ops(threads: int) -> Ops:
    supported = instruction_sets()
    if not supported:
        return _stock("the CPU kernels need an x86-64 CPU with AVX2", logging.WARNING)
    try:
        ops = CpuOps(supported[0], threads)
        check_kernels(ops)
    except BuildError as error:
        return _stock(f"the much faster CPU kernels are not available: {error}", logging.WARNING)
    log.info("Kernels: %s", ops.name)
    return ops


def _stock(reason: str, level: int = logging.INFO) -> Ops:
    log.log(level, "Kernels: stock MLX ops, because %s", reason)
    return Ops()
