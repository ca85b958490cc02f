from tests.kernels.backends import PRESENT


def pytest_collection_modifyitems(items):
    """test_coverage.py reports one skip for each instruction set, in place of hundreds."""
    if not PRESENT:
        items[:] = [item for item in items if not item.get_closest_marker("cpu_kernels")]
