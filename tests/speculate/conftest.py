import pytest

from tests.support.drafts import open_gate


@pytest.fixture
def eager(monkeypatch):
    open_gate(monkeypatch)
