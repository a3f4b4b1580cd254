"""The public interface for placement policies from other packages. docs/concepts/scheduling.md has an example."""

from packhorse.cell.fit import Machines
from packhorse.cell.need import WHOLE_DEVICE, Dimension, Need
from packhorse.scheduler.policy import Policy, Scores, Task

__all__ = ["WHOLE_DEVICE", "Dimension", "Machines", "Need", "Policy", "Scores", "Task"]
