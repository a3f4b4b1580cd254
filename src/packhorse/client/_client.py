"""The client."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from packhorse.client._command import RemoteCommand
from packhorse.client._errors import InvalidJobError, NotFoundError, PackhorseError, RefusedError, WaitTimeoutError
from packhorse.client._files import JobFiles, as_documents, load, logged
from packhorse.client._forecasting import Forecasting
from packhorse.client._history import History
from packhorse.client._hosted import Hosted
from packhorse.client._logs import LogCursor
from packhorse.client._operating import Operating
from packhorse.client._outside import Outside
from packhorse.client._polling import OutageTolerance
from packhorse.client._seeding import in_requests, summed
from packhorse.client._settings import find_settings, load_settings
from packhorse.client._transport import Transport
from packhorse.formats.foreign.importing.report import ImportOptions
from packhorse.formats.schema.problems import Problem
from packhorse.model.backoff import Backoff
from packhorse.model.job import DEFAULT_NAMESPACE, JobKey
from packhorse.model.names import JOB_NAME
from packhorse.model.parts import MAIN
from packhorse.model.usage import Sample
from packhorse.plugins import Policies
from packhorse.wire import api
from packhorse.wire.settings import ClientSettings

_POLLING = Backoff(first_s=0.02, longest_s=0.5, growth=1.3)


class Client(Operating, Forecasting, Outside, Hosted):
    """A connection to one cell. Methods raise subclasses of PackhorseError, and nothing else."""

    def __init__(
        self,
        url: str | Sequence[str],
        token: str,
        ca_file: str | None = None,
        *,
        timeout_s: float = 60.0,
        retry_s: float = 15.0,
        namespace: str | None = None,
    ) -> None:
        """`url` may name several masters, and `namespace` is for the calls and jobs that name none.

        A call that fails for a passing reason is repeated for up to `retry_s`, and is never carried out twice.
        """
        urls = url.split(",") if isinstance(url, str) else url
        self._urls = list(dict.fromkeys(each.strip().rstrip("/") for each in urls))
        self._ca_file, self.default_namespace = ca_file, namespace or DEFAULT_NAMESPACE
        self._transport = Transport(self._urls, token, ca_file, timeout_s, retry_s)
        self._watch_s = min(timeout_s / 2, 10.0)
        super().__init__(self._transport)

    @property
    def history(self) -> History:
        return History(self._transport, self.default_namespace)

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        """The cell that a `client.toml` names."""
        settings = load_settings(path)
        return cls(
            [*settings.url.split(","), *settings.other_urls],
            settings.token,
            settings.ca_file,
            namespace=settings.namespace,
        )

    @classmethod
    def from_environment(cls) -> Self:
        """The cell that `PACKHORSE_CONFIG` names, or else the one that `packhorse dev` is running."""
        return cls.from_file(find_settings())

    def sign_in_link(self, url: str | None = None) -> str:
        """It signs one browser in to the dashboard. `url` is where that reaches a master, if not where this does.

        A master on this computer is given by its plain HTTP, if it serves that, since no browser knows its authority.
        """
        link, own = self._transport.call_once("POST", api.LINKS_PATH, api.SignInLink), self._transport.url
        is_local = urlsplit(own).hostname in ("127.0.0.1", "::1", "localhost")
        return (url or (is_local and link.plain_url) or own).rstrip("/") + link.path

    def save_settings(self, path: str | Path, token: str, namespace: str | None = None) -> None:
        """Write a `client.toml` for this cell with another token. Raises OSError."""
        ca_file = self._ca_file and str(Path(self._ca_file).absolute())
        ClientSettings(self._urls[0], token, ca_file, namespace, tuple(self._urls[1:])).save(Path(path))

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(
        self, *jobs: Mapping[str, Any], again: bool = False, secrets: Sequence[api.GivenSecret] = ()
    ) -> list[api.JobChange]:
        """Create or update jobs, given as a job file has them. `again` reruns those that have not changed.

        `secrets` are set together with the jobs, and not at all if those are refused.
        """
        request = api.SubmitRequest(as_documents(jobs, self.default_namespace), again, list(secrets))
        return self._call("POST", "/v1/jobs", list[api.JobChange], request)

    def submit_files(
        self,
        *paths: str | Path,
        namespace: str | None = None,
        again: bool = False,
        options: ImportOptions | None = None,
    ) -> list[api.JobChange]:
        """Submit every job in these files and the secrets that they hold, or nothing. Notes are logged as warnings."""
        found = logged(self.load_files(*paths, namespace=namespace, options=options))
        return self.submit(*found.jobs, again=again, secrets=found.secrets)

    def read_files(self, *paths: str | Path, namespace: str | None = None) -> list[dict[str, Any]]:
        """The jobs of `load_files`. Notes are logged as warnings."""
        return logged(self.load_files(*paths, namespace=namespace)).jobs

    def load_files(
        self, *paths: str | Path, namespace: str | None = None, options: ImportOptions | None = None
    ) -> JobFiles:
        """The jobs in these files, of any format. `namespace` is for the jobs that name none."""
        namespace = namespace or self.default_namespace
        try:
            return load(paths, Policies(), options, namespace)
        except InvalidJobError as error:
            if any(each.field != "policy" for each in error.problems) or "-" in paths:
                raise
            return load(paths, self.cell().policies, options, namespace)  # it may have plug-ins that we lack

    def jobs(self, *, namespace: str | None = None) -> list[api.JobSummary]:
        """The jobs of one namespace, or of all that the token is for."""
        return self._every("/v1/jobs", list[api.JobSummary], namespace=namespace)

    def status(self, name: str, *, namespace: str | None = None) -> api.JobStatus:
        first, *rest = self._transport.pages(self._path(namespace, name), api.JobStatus)
        first.tasks.extend(task for page in rest for task in page.tasks)
        return first

    def summary(self, name: str, *, namespace: str | None = None) -> api.JobSummary:
        return self._call("GET", self._path(namespace, name) + "/summary", api.JobSummary)

    def scale(self, name: str, replicas: int, *, namespace: str | None = None) -> api.JobChange:
        return self._call("POST", self._path(namespace, name) + "/scale", api.JobChange, api.ScaleRequest(replicas))

    def stop(self, name: str, *, namespace: str | None = None) -> api.JobChange:
        return self._call("POST", self._path(namespace, name) + "/stop", api.JobChange)

    def restart(self, name: str, *, namespace: str | None = None) -> api.JobChange:
        """Replace every task of a service or a system job, as an update would, with the same images."""
        return self._call("POST", self._path(namespace, name) + "/restart", api.JobChange)

    def remove(self, name: str, *, namespace: str | None = None) -> api.JobChange:
        """Forget a job that has ended."""
        return self._call("DELETE", self._path(namespace, name), api.JobChange)

    def versions(self, name: str, *, namespace: str | None = None) -> list[api.JobVersion]:
        return self._call("GET", self._path(namespace, name) + "/versions", list[api.JobVersion])

    def rollback(self, name: str, version: int | None = None, *, namespace: str | None = None) -> api.JobChange:
        return self._call(
            "POST", self._path(namespace, name) + "/rollback", api.JobChange, api.RollbackRequest(version)
        )

    def promote(self, name: str, *, namespace: str | None = None) -> api.JobChange:
        return self._call("POST", self._path(namespace, name) + "/promote", api.JobChange)

    def endpoints(self, name: str, *, namespace: str | None = None) -> api.Endpoints:
        return self._call("GET", self._path(namespace, name) + "/endpoints", api.Endpoints)

    def watch_endpoints(self, name: str, *, namespace: str | None = None) -> Iterator[api.Endpoints]:
        """Those of now, and then each change, for ever. A master that is away for less than 30 s is waited for."""
        path, tolerance = self._path(namespace, name) + "/endpoints", OutageTolerance()
        yield (known := self.endpoints(name, namespace=namespace))
        while True:
            found = None
            with tolerance.attempt():
                found = self._call("GET", path, api.Endpoints, unless=known.tag, wait=self._watch_s)
            if found is None:
                time.sleep(_POLLING.longest_s)
            elif found.tag != known.tag:
                yield (known := found)

    def watch(
        self, since: int | None = None, *, namespace: str | None = None, job: str | None = None
    ) -> Iterator[api.News]:
        """Each commit after the revision `since`, or from now, for ever. The first holds only the revision.

        It resumes by itself after a break or a failover, and raises TooOldError if it cannot.
        """
        tolerance, begun = OutageTolerance(), False
        while True:
            with tolerance.attempt():
                for news in self._transport.lines("/v1/watch", api.News, since=since, namespace=namespace, job=job):
                    tolerance.reset()
                    if news or not begun:
                        yield news
                    since, begun = news.revision, True
            time.sleep(_POLLING.first_s * 5)

    def usage(self, *, namespace: str | None = None) -> list[api.JobUsage]:
        """For the jobs of one namespace, or of all that the token is for."""
        return self._every("/v1/usage/jobs", list[api.JobUsage], namespace=namespace)

    def job_usage(self, name: str, *, namespace: str | None = None) -> api.JobUsageDetail:
        return self._call("GET", self._path(namespace, name) + "/usage", api.JobUsageDetail)

    def seed(self, name: str, samples: Iterable[Sample], *, namespace: str | None = None) -> api.Seeded:
        """Add to a job's history, even before it is run. Times that it has history for are left as they are."""
        return self.seed_jobs([((namespace or self.default_namespace, name), samples)])[0]

    def seed_jobs(
        self,
        histories: Iterable[tuple[tuple[str, str], Iterable[Sample]]],
        *,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> list[api.Seeded]:
        """Each is `((namespace, name), samples)`. All of them, and the token's rights, are checked first."""
        jobs = [(self._path(*key) + "/usage", key[0], in_requests(JobKey(*key), each)) for key, each in histories]
        for path in {namespace: path for path, namespace, _ in jobs}.values() if len(jobs) > 1 else ():
            self._call("POST", path, api.Seeded, api.SeedRequest([]))
        results, done, total = [], 0, sum(len(requests) for *_, requests in jobs)
        for path, _, requests in jobs:
            replies = []
            for samples in requests:
                try:
                    replies.append(self._call("POST", path, api.Seeded, api.SeedRequest(samples)))
                except PackhorseError as error:
                    if done:
                        error.args = (f"{error} (what was sent before is kept; seeding again adds only the rest)",)
                    raise
                done += 1
                if on_progress:
                    on_progress(done, total)
            results.append(summed(replies))
        return results

    def secrets(self, *, namespace: str | None = None) -> list[api.SecretStatus]:
        return self._every(self._under_namespace("secrets", namespace), list[api.SecretStatus])

    def set_secret(self, name: str, value: bytes | str, *, namespace: str | None = None) -> None:
        request = api.SecretRequest(value.encode() if isinstance(value, str) else value)
        self._call("PUT", self._under_namespace("secrets", namespace, name), type(None), request)

    def remove_secret(self, name: str, *, namespace: str | None = None) -> None:
        self._call("DELETE", self._under_namespace("secrets", namespace, name), type(None))

    def _under_namespace(self, kind: str, namespace: str | None, *name: str) -> str:
        try:
            namespace, *rest = map(JOB_NAME.check, (namespace or self.default_namespace, *name))
        except ValueError as error:
            raise InvalidJobError([Problem(str(error))]) from None
        return "/".join((f"/v1/namespaces/{namespace}/{kind}", *rest))

    def why(self, name: str, task: int | None = None, *, namespace: str | None = None) -> api.Explanation:
        return self._call("GET", self._path(namespace, name) + "/why", api.Explanation, task=task)

    def wait(
        self,
        name: str,
        *,
        namespace: str | None = None,
        timeout_s: float | None = None,
        on_progress: Callable[[api.JobSummary], None] | None = None,
    ) -> api.JobSummary:
        """Until the job is `settled`. A master that is away for less than 30 s is waited for."""
        started_s, tolerance = time.monotonic(), OutageTolerance()
        pause_s, note = _POLLING.first_s, "the master is not answering"
        while True:
            with tolerance.attempt():
                summary = self.summary(name, namespace=namespace)
                if on_progress:
                    on_progress(summary)
                if summary.settled:
                    return summary
                note = f"it is {summary.state}" + (f"; {summary.note}" if summary.note else "")
            if timeout_s is not None and time.monotonic() - started_s >= timeout_s:
                raise WaitTimeoutError(f"gave up waiting for {name}: {note}")
            time.sleep(pause_s)
            pause_s = _POLLING.after_s(pause_s)

    def log_cursor(
        self,
        name: str,
        task: int = 0,
        *,
        namespace: str | None = None,
        last_bytes: int | None = None,
        previous: int = 0,
        part: str = MAIN,
    ) -> LogCursor:
        """A place in a task's output: at the start of what is kept, or `last_bytes` before its end.

        Each time that a task is placed it starts a new log, and `previous` goes back that many.
        """
        path = f"{self._path(namespace, name)}/tasks/{task}/logs"
        return LogCursor(
            lambda assignment, offset: self._call(
                "GET", path, api.LogPage, assignment=assignment, offset=offset, previous=previous, part=part
            ),
            -last_bytes if last_bytes else 0,
        )

    def logs(
        self,
        name: str,
        task: int = 0,
        *,
        namespace: str | None = None,
        follow: bool = False,
        previous: int = 0,
        part: str = MAIN,
    ) -> Iterator[bytes]:
        """A task's output and errors, as it wrote them. With `follow`, until it ends."""
        cursor = self.log_cursor(name, task, namespace=namespace, previous=previous, part=part)
        tolerance, follow = OutageTolerance(), follow and not previous
        while True:
            try:
                with tolerance.attempt() if follow else nullcontext():
                    yield from cursor.read()
            except RefusedError:  # it has not started, or its machine is away; for a missing job, `summary` raises too
                if (
                    not follow
                    or self.summary(name, namespace=namespace).ended
                    or task not in self._tasks(name, namespace)
                ):
                    raise
            if not follow or cursor.ended:
                return
            time.sleep(_POLLING.longest_s / 2)

    def exec(
        self,
        name: str,
        command: Sequence[str] | str,
        *,
        task: int = 0,
        namespace: str | None = None,
        part: str = MAIN,
        terminal: str | None = None,
        size: tuple[int, int] | None = None,
    ) -> RemoteCommand:
        """Start a command in a running task. `terminal` is a value for TERM, and `size` is rows and columns."""
        words = ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)
        path, request = (
            self._path(namespace, name),
            api.ExecRequest(words, part, terminal, size and api.TerminalSize(*size)),
        )
        session = self._transport.call_once("POST", f"{path}/tasks/{task}/exec", api.ExecSession, request)
        return RemoteCommand(self._transport, f"{path}/exec/{session.id}")

    def volumes(self, *, namespace: str | None = None, everywhere: bool = False) -> list[api.VolumeStatus]:
        """Those of one namespace, or with `everywhere`, of all that the token is for."""
        path = "/v1/volumes" if everywhere else self._under_namespace("volumes", namespace)
        return self._every(path, list[api.VolumeStatus])

    def release_volumes(self, name: str, task: int | None = None, *, namespace: str | None = None) -> None:
        """Let one task, or all of a job's, start on any machine with empty volumes. The data is kept for a while."""
        self._call("DELETE", self._path(namespace, name) + "/volumes", type(None), task=task)

    def attach_volume(self, volume: int, name: str, task: int = 0, *, namespace: str | None = None) -> None:
        """Give a released or unclaimed volume to a task. Any volume that the task has is released."""
        path = self._under_namespace("volumes", namespace, str(volume), "attach")
        self._call("POST", path, type(None), api.AttachRequest(name, task))

    def delete_volume(self, volume: int, *, namespace: str | None = None) -> None:
        """Delete the data of a released or unclaimed volume for good."""
        self._call("DELETE", self._under_namespace("volumes", namespace, str(volume)), type(None))

    def _tasks(self, name: str, namespace: str | None) -> list[int]:
        return [each.index for each in self.status(name, namespace=namespace).tasks]

    def _path(self, namespace: str | None, name: str) -> str:
        for each in (namespace := namespace or self.default_namespace, name):
            if not JOB_NAME.allows(each):
                hint = "; give the job's name, not its file" if each.endswith((".yaml", ".yml", ".json")) else ""
                raise NotFoundError(f"there is no job or namespace named {each[:70]!r}{hint}")
        return f"/v1/jobs/{namespace}/{name}"
