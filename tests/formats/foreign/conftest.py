import pytest

from tests.rigs.imports import Bench


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path / "project")
