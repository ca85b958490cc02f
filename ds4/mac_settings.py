"""The switch that gives the engine a Mac's settings on Linux, so that its path can be tested."""

import os
from enum import Enum

import mlx.core as mx

from ds4.errors import Ds4Error

VARIABLE = "DS4_MAC_SETTINGS"


class MacSettings(Enum):
    OFF = "off"
    """Each step is read before the next is laid out, and prefill chunks are a CPU's."""
    CPU = "cpu"
    """A Mac's overlap and tiles. The CPU kernels do the arithmetic, so real models can run."""
    METAL = "metal"
    """A Mac's overlap, tiles and kernels. On Linux the kernels are emulated, and all are kept."""


def has_metal() -> bool:
    """Whether arrays are really computed on an Apple GPU, whatever the switch says."""
    return mx.metal.is_available() and mx.default_device() == mx.gpu


def mac_settings() -> MacSettings:
    """The value of DS4_MAC_SETTINGS, or this machine's own. Raises Ds4Error for an unknown one."""
    value = os.environ.get(VARIABLE) or ("metal" if has_metal() else "off")
    try:
        return MacSettings(value)
    except ValueError:
        raise Ds4Error(f"{VARIABLE} must be off, cpu or metal, not {value!r}") from None
