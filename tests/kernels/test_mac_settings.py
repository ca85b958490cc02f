"""DS4_MAC_SETTINGS decides overlap, tiles and kernels together."""

import sys

import pytest

from ds4.errors import Ds4Error
from ds4.kernels.selection import select_ops
from ds4.model import device
from ds4.settings import Settings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a Mac has no emulator")


@pytest.mark.parametrize(
    ("value", "overlaps", "tile", "metal"),
    [
        ("", False, 16, False),
        ("off", False, 16, False),
        ("cpu", True, 64, False),
        ("metal", True, 64, True),
    ],
)
def test_each_value(monkeypatch, value, overlaps, tile, metal):
    monkeypatch.setenv("DS4_MAC_SETTINGS", value)
    assert (device.overlaps_steps(), device.matmul_tile()) == (overlaps, tile)
    assert (select_ops(Settings(threads=1)).name == "Metal") == metal
    assert select_ops(Settings(kernels="off")).name == "plain ops"


def test_an_unknown_value_is_refused(monkeypatch):
    monkeypatch.setenv("DS4_MAC_SETTINGS", "1")
    with pytest.raises(Ds4Error, match="DS4_MAC_SETTINGS must be off, cpu or metal, not '1'"):
        device.overlaps_steps()


def test_a_missing_emulator_is_named(monkeypatch):
    monkeypatch.setenv("DS4_MAC_SETTINGS", "metal")
    for name in ("tests", "tests.metal", "tests.metal.emulator"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(Ds4Error, match="set PYTHONPATH to a checkout"):
        select_ops(Settings())
