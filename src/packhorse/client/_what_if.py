"""The methods of `Client` that ask what would happen. None of them changes the cell."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import structs

from packhorse.client._files import as_documents
from packhorse.client._transport import Transport
from packhorse.wire import api


class WhatIfMixin:
    """Adds the methods for plans, what-if questions and snapshots to `Client`."""

    default_namespace: str
    _transport: Transport

    def plan(
        self, *jobs: Mapping[str, Any], again: bool = False, secrets: Sequence[api.GivenSecret] = ()
    ) -> api.Forecast:
        """Return what `submit` would change, place and evict, without changing anything.

        If `submit` would refuse the jobs, this raises the same error.
        """
        request = api.SubmitRequest(as_documents(jobs, self.default_namespace), again, list(secrets))
        return self._transport.call_slowly("/v1/plan", api.Forecast, request, api.THINKING_S)

    def what_if(self, question: api.WhatIf) -> api.Forecast:
        """Simulate changes on a copy of the cell, and return the result. This needs an operator's token."""
        run, fit = (as_documents(each, self.default_namespace) for each in (question.run, question.fit))
        asked = structs.replace(question, run=run, fit=fit)
        return self._transport.call_slowly("/v1/what-if", api.Forecast, asked, api.THINKING_S)

    def snapshot(self) -> bytes:
        """Return the contents of a file for `packhorse what-if --snapshot`.

        The snapshot holds no secrets. This needs an operator's token.
        """
        return self._transport.download("/v1/snapshot", api.THINKING_S)
