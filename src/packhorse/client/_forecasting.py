"""The calls that ask what would happen. None of them changes the cell."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import structs

from packhorse.client._files import as_documents
from packhorse.client._transport import Transport
from packhorse.wire import api


class Forecasting:
    default_namespace: str
    _transport: Transport

    def plan(
        self, *jobs: Mapping[str, Any], again: bool = False, secrets: Sequence[api.GivenSecret] = ()
    ) -> api.Forecast:
        """What `submit` would do. It raises what that would."""
        request = api.SubmitRequest(as_documents(jobs, self.default_namespace), again, list(secrets))
        return self._transport.call_slowly("/v1/plan", api.Forecast, request, api.THINKING_S)

    def what_if(self, question: api.WhatIf) -> api.Forecast:
        """For operators."""
        run, fit = (as_documents(each, self.default_namespace) for each in (question.run, question.fit))
        asked = structs.replace(question, run=run, fit=fit)
        return self._transport.call_slowly("/v1/what-if", api.Forecast, asked, api.THINKING_S)

    def snapshot(self) -> bytes:
        """For operators: a file for `packhorse what-if --snapshot`, with no secrets in it."""
        return self._transport.download("/v1/snapshot", api.THINKING_S)
