"""Cases are made only for the kernels that this machine can run. These skips name the rest."""

import pytest

from tests.kernels.backends import INSTRUCTION_SETS, PRESENT, ops_for
from tests.metal.backend import builder


@pytest.mark.parametrize("backend", INSTRUCTION_SETS)
def test_the_cpu_kernels_are_tested(backend):
    label = INSTRUCTION_SETS[backend].label
    if backend not in PRESENT:
        pytest.skip(f"this machine is not Linux with {label}, so those kernels are not tested")
    assert label in ops_for(backend).name


def test_the_metal_kernels_are_tested():
    assert callable(builder())
