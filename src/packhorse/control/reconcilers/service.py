"""Reconciles a service, which keeps a number of replicas serving."""

from packhorse.control.reconcilers.rolling import RollingReconciler


class ServiceReconciler(RollingReconciler):
    """A replacement starts before its old task stops, wherever two copies of a task can run at once."""

    moves_off_drained_machines = True

    @property
    def max_surge(self) -> int:
        spec, rollout = self._job.spec, self._job.job.rollout
        fast = rollout is None or rollout.fast or not self._job.approved
        return 0 if spec.volumes or spec.at_most_once else spec.update.surge(spec.replicas, fast=fast)
