"""The methods of `Client` for volumes."""

from packhorse.client._namespaced import Namespaced
from packhorse.wire import api


class VolumesMixin(Namespaced):
    """Adds the methods for volumes to `Client`."""

    def volumes(self, *, namespace: str | None = None, everywhere: bool = False) -> list[api.VolumeStatus]:
        """List the volumes of one namespace. With `everywhere`, list those of all that the token can see."""
        path = "/v1/volumes" if everywhere else self._namespace_path("volumes", namespace)
        return self._transport.all_pages(path, list[api.VolumeStatus])

    def release_volumes(self, name: str, task: int | None = None, *, namespace: str | None = None) -> None:
        """Let one task, or all of a job's tasks, start on any machine with empty volumes.

        The old data is kept for a limited time, and `attach_volume` gives it back.
        """
        self._transport.call("DELETE", self._job_path(namespace, name) + "/volumes", type(None), task=task)

    def attach_volume(self, volume: int, name: str, task: int = 0, *, namespace: str | None = None) -> None:
        """Give a released or unclaimed volume to a task. Any volume that the task has is released."""
        path = self._namespace_path("volumes", namespace, str(volume), "attach")
        self._transport.call("POST", path, type(None), api.AttachRequest(name, task))

    def delete_volume(self, volume: int, *, namespace: str | None = None) -> None:
        """Permanently delete the data of a released or unclaimed volume."""
        self._transport.call("DELETE", self._namespace_path("volumes", namespace, str(volume)), type(None))
