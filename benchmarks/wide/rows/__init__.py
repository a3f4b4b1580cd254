"""The rows, in one module for each topic. Importing a module declares its rows."""

import importlib

from benchmarks.wide.row import ROWS

__all__ = ["ROWS"]

TOPICS = (
    "jobs", "rollouts", "batch", "placement", "machines", "forecasts", "history", "monitoring", "tenancy", "outside",
    "files",
)  # fmt: skip

for _topic in TOPICS:
    importlib.import_module(f"{__name__}.{_topic}")
