import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.rigs.postgres import Postgres, programs
from tests.rigs.real import RealCell, need

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.rigs.stories")
os.environ["PACKHORSE_ENGINE"] = "none"  # no test may use an engine that it did not start


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share this machine's ports run one after another, and so do those that share the engines."""
    groups = dict.fromkeys(("real", "cli", "frozen"), "processes") | {"containers": "containers", "web": "web"}
    for item in items:
        if group := groups.get(item.path.relative_to(Path(__file__).parent).parts[0]):
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def no_outside_cell(monkeypatch, tmp_path):
    monkeypatch.delenv("PACKHORSE_CONFIG", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def own_cell(tmp_path):
    """A master and no agents, for a test that breaks things."""
    with RealCell(tmp_path) as cell:
        yield cell


@pytest.fixture(scope="session")
def postgres():
    need(programs(), "PostgreSQL")
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def cell(tmp_path_factory):
    """A master and three agents, shared. Each test uses job names of its own."""
    with RealCell(tmp_path_factory.mktemp("cell")) as cell:
        cell.start_master()
        cell.start_agents("m1", "m2", "m3")
        yield cell
