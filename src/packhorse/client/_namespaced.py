"""Builds the routes of the things that belong to a namespace, for the methods of `Client`."""

from packhorse.client._errors import InvalidJobError, NotFoundError
from packhorse.client._transport import Transport
from packhorse.formats.schema.problems import Problem
from packhorse.model.names import JOB_NAME


class Namespaced:
    """The base of the mixins whose methods take a `namespace`, which defaults to `default_namespace`."""

    default_namespace: str
    _transport: Transport

    def _namespace_path(self, kind: str, namespace: str | None, *name: str) -> str:
        try:
            namespace, *rest = map(JOB_NAME.check, (namespace or self.default_namespace, *name))
        except ValueError as error:
            raise InvalidJobError([Problem(str(error))]) from None
        return "/".join((f"/v1/namespaces/{namespace}/{kind}", *rest))

    def _job_path(self, namespace: str | None, name: str) -> str:
        """Return a job's route. A name that no job can have raises NotFoundError, and never becomes part of a URL."""
        for segment in (namespace := namespace or self.default_namespace, name):
            if not JOB_NAME.allows(segment):
                hint = "; give the job's name, not its file" if segment.endswith((".yaml", ".yml", ".json")) else ""
                raise NotFoundError(f"there is no job or namespace named {segment[:70]!r}{hint}")
        return f"/v1/jobs/{namespace}/{name}"
