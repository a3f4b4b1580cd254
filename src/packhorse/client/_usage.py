"""The methods of `Client` for jobs' measured use."""

from collections.abc import Callable, Iterable

from packhorse.client._errors import PackhorseError
from packhorse.client._namespaced import Namespaced
from packhorse.client._seeding import split_into_requests, sum_replies
from packhorse.model.job import JobKey
from packhorse.model.usage import Sample
from packhorse.wire import api


class UsageMixin(Namespaced):
    """Adds the methods for jobs' measured use to `Client`."""

    def usage(self, *, namespace: str | None = None) -> list[api.JobUsage]:
        """List the request, charge and use of each job in one namespace, or in all that the token can see."""
        return self._transport.all_pages("/v1/usage/jobs", list[api.JobUsage], namespace=namespace)

    def job_usage(self, name: str, *, namespace: str | None = None) -> api.JobUsageDetail:
        """Return one job's request, charge and use, with its history by day."""
        return self._transport.call("GET", self._job_path(namespace, name) + "/usage", api.JobUsageDetail)

    def seed(self, name: str, samples: Iterable[Sample], *, namespace: str | None = None) -> api.Seeded:
        """Add samples to a job's usage history, even before the job has run.

        A 5-minute interval that already has data is left unchanged, so it is safe to repeat the call.
        """
        return self.seed_jobs([((namespace or self.default_namespace, name), samples)])[0]

    def seed_jobs(
        self,
        histories: Iterable[tuple[tuple[str, str], Iterable[Sample]]],
        *,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> list[api.Seeded]:
        """Add samples to the usage history of several jobs, each given as `((namespace, name), samples)`.

        All samples and the token's rights are checked before any sample is sent. `on_progress` is called with the
        number of requests sent so far and the total number.
        """
        jobs = [
            (self._job_path(*key) + "/usage", key[0], split_into_requests(JobKey(*key), each))
            for key, each in histories
        ]
        if len(jobs) > 1:  # an empty request to each namespace checks the token's rights
            for path in {namespace: path for path, namespace, _ in jobs}.values():
                self._transport.call("POST", path, api.Seeded, api.SeedRequest([]))
        results = []
        done, total = 0, sum(len(requests) for *_, requests in jobs)
        for path, _, requests in jobs:
            replies = []
            for samples in requests:
                try:
                    replies.append(self._transport.call("POST", path, api.Seeded, api.SeedRequest(samples)))
                except PackhorseError as error:
                    if done:
                        error.args = (f"{error} (what was sent before is kept; seeding again adds only the rest)",)
                    raise
                done += 1
                if on_progress:
                    on_progress(done, total)
            results.append(sum_replies(replies))
        return results
