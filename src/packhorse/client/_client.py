"""Defines `Client` and its methods for jobs and their tasks. Mixins add the other methods."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from packhorse.client._admin import AdminMixin
from packhorse.client._command import RemoteCommand
from packhorse.client._errors import InvalidJobError, RefusedError, WaitTimeoutError
from packhorse.client._files import JobFiles, as_documents, load, log_notes
from packhorse.client._history import History
from packhorse.client._logs import LogCursor
from packhorse.client._placement_only import PlacementOnlyMixin
from packhorse.client._polling import OutageTolerance
from packhorse.client._schedulers import SchedulersMixin
from packhorse.client._secrets import SecretsMixin
from packhorse.client._settings import find_settings, load_settings
from packhorse.client._sign_in import SignIn
from packhorse.client._transport import Transport, url_list
from packhorse.client._usage import UsageMixin
from packhorse.client._volumes import VolumesMixin
from packhorse.client._what_if import WhatIfMixin
from packhorse.formats.foreign.importing.report import ImportOptions
from packhorse.model.backoff import Backoff
from packhorse.model.job import DEFAULT_NAMESPACE
from packhorse.model.parts import MAIN
from packhorse.plugins import Policies
from packhorse.wire import api
from packhorse.wire.settings import ClientSettings

_POLLING = Backoff(first_s=0.02, longest_s=0.5, growth=1.3)


class Client(UsageMixin, SecretsMixin, VolumesMixin, AdminMixin, WhatIfMixin, SchedulersMixin, PlacementOnlyMixin):
    """A connection to one cell. Use it in a `with` block, or call `close`.

    The client finds the leader among the masters, follows the pages of long lists, and retries temporary failures
    without carrying out a change twice. Its calls to the cell raise only subclasses of PackhorseError.

    A `namespace` argument defaults to `default_namespace`, unless the method says otherwise.
    """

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
        """Prepare to call the masters at `url`, which is a list or a string with commas between the addresses.

        `ca_file` holds the certificate of the cell's authority. Without it, the system's authorities are trusted.
        `timeout_s` limits each call, including its retries. A call that fails for a temporary reason is retried for up
        to `retry_s`. `namespace` applies to the calls and jobs that name no namespace.
        """
        self._urls = url_list(url)
        self._ca_file = ca_file
        self.default_namespace = namespace or DEFAULT_NAMESPACE
        self._transport = Transport(self._urls, token, ca_file, timeout_s, retry_s)
        self._watch_s = min(timeout_s / 2, 10.0)
        super().__init__(self._transport)

    @property
    def history(self) -> History:
        """The methods for the cell's record, its placement events and its webhooks."""
        return History(self._transport, self.default_namespace)

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        """Return a client for the cell that a `client.toml` names, or raise SettingsError."""
        settings = load_settings(path)
        return cls(
            [*settings.url.split(","), *settings.other_urls],
            settings.token,
            settings.ca_file,
            namespace=settings.namespace,
        )

    @classmethod
    def from_environment(cls) -> Self:
        """Return a client for the cell that `PACKHORSE_CONFIG` names, `packhorse dev` runs, or you signed in to."""
        return cls.from_file(find_settings())

    @classmethod
    def from_identity_token(
        cls, url: str | Sequence[str], id_token: str, ca_file: str | None = None, *, namespace: str | None = None
    ) -> Self:
        """Exchange a CI system's identity token for a short session, and return a client that uses it."""
        with SignIn(url, ca_file) as sign_in:
            return cls(url, sign_in.exchange(id_token).token, ca_file, namespace=namespace)

    def sign_in_link(self, url: str | None = None) -> str:
        """Return a link that signs one browser in to the dashboard, with the rights of this client's token.

        Give `url` if the browser reaches a master at another address than this client does. If the master is on this
        computer and serves plain HTTP, the link uses that, because no browser trusts the cell's authority.
        """
        link = self._transport.call_once("POST", api.LINKS_PATH, api.SignInLink)
        master_url = self._transport.url
        is_local = urlsplit(master_url).hostname in ("127.0.0.1", "::1", "localhost")
        return (url or (is_local and link.plain_url) or master_url).rstrip("/") + link.path

    def save_settings(self, path: str | Path, token: str, namespace: str | None = None) -> None:
        """Write a `client.toml` for this cell that holds another token. Raises OSError if the write fails."""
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
        """Create or update jobs, and return what changed for each. If any job is refused, none is submitted.

        Each job is a mapping with the fields of a job file. With `again`, jobs that have not changed are run again.
        `secrets` are stored together with the jobs, and are not stored if the jobs are refused.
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
        """Submit all the jobs and secrets in these files, or none of them. Import notes are logged as warnings."""
        found = log_notes(self.load_files(*paths, namespace=namespace, options=options))
        return self.submit(*found.jobs, again=again, secrets=found.secrets)

    def read_files(self, *paths: str | Path, namespace: str | None = None) -> list[dict[str, Any]]:
        """Return the jobs in these files, without submitting them. Import notes are logged as warnings."""
        return log_notes(self.load_files(*paths, namespace=namespace)).jobs

    def load_files(
        self, *paths: str | Path, namespace: str | None = None, options: ImportOptions | None = None
    ) -> JobFiles:
        """Return the jobs, secrets and import notes in these files and folders, which may be of any supported format.

        `namespace` applies to the jobs that name none. Unlike `import_files`, this accepts a policy that is installed
        only on the master. Raises InvalidJobError if a file has a problem.
        """
        namespace = namespace or self.default_namespace
        try:
            return load(paths, Policies(), options, namespace)
        except InvalidJobError as error:
            if any(each.field != "policy" for each in error.problems) or "-" in paths:
                raise
            # The master may have policy plug-ins that are not installed here.
            return load(paths, self.cell().policies, options, namespace)

    def jobs(self, *, namespace: str | None = None) -> list[api.JobSummary]:
        """List the jobs of one namespace. Without `namespace`, list those of every namespace that the token can see."""
        return self._all_pages("/v1/jobs", list[api.JobSummary], namespace=namespace)

    def status(self, name: str, *, namespace: str | None = None) -> api.JobStatus:
        """Return a job's state, its specification and all of its tasks."""
        first, *rest = self._transport.pages(self._job_path(namespace, name), api.JobStatus)
        first.tasks.extend(task for page in rest for task in page.tasks)
        return first

    def summary(self, name: str, *, namespace: str | None = None) -> api.JobSummary:
        """Return a job's state with counts of its tasks. For a large job, this is much cheaper than `status`."""
        return self._call("GET", self._job_path(namespace, name) + "/summary", api.JobSummary)

    def scale(self, name: str, replicas: int, *, namespace: str | None = None) -> api.JobChange:
        """Change a job's number of tasks. The tasks that remain are not restarted."""
        return self._call("POST", self._job_path(namespace, name) + "/scale", api.JobChange, api.ScaleRequest(replicas))

    def stop(self, name: str, *, namespace: str | None = None) -> api.JobChange:
        """Ask a job's tasks to stop, without waiting for them. The job's status and logs remain."""
        return self._call("POST", self._job_path(namespace, name) + "/stop", api.JobChange)

    def restart(self, name: str, *, namespace: str | None = None) -> api.JobChange:
        """Replace every task of a service or a system job in a rolling update, with the same images."""
        return self._call("POST", self._job_path(namespace, name) + "/restart", api.JobChange)

    def remove(self, name: str, *, namespace: str | None = None) -> api.JobChange:
        """Remove a job that has ended or been stopped."""
        return self._call("DELETE", self._job_path(namespace, name), api.JobChange)

    def versions(self, name: str, *, namespace: str | None = None) -> list[api.JobVersion]:
        """List a job's versions, oldest first, with what changed in each."""
        return self._call("GET", self._job_path(namespace, name) + "/versions", list[api.JobVersion])

    def rollback(self, name: str, version: int | None = None, *, namespace: str | None = None) -> api.JobChange:
        """Submit an earlier version of a job again, as a new version.

        During an update, the default is the version that the update started from. Otherwise it is the latest version
        that ran something different and did not fail.
        """
        return self._call(
            "POST", self._job_path(namespace, name) + "/rollback", api.JobChange, api.RollbackRequest(version)
        )

    def promote(self, name: str, *, namespace: str | None = None) -> api.JobChange:
        """Let a job's update continue past its canaries, or resume an update that has halted."""
        return self._call("POST", self._job_path(namespace, name) + "/promote", api.JobChange)

    def endpoints(self, name: str, *, namespace: str | None = None) -> api.Endpoints:
        """Return the addresses and ports of a job's healthy tasks."""
        return self._call("GET", self._job_path(namespace, name) + "/endpoints", api.Endpoints)

    def routes(self, *, namespace: str | None = None) -> list[api.RouteStatus]:
        """List the routes of a namespace's jobs, or by default of every job that the token can see."""
        return self._all_pages("/v1/routes", list[api.RouteStatus], namespace=namespace)

    def watch_endpoints(self, name: str, *, namespace: str | None = None) -> Iterator[api.Endpoints]:
        """Yield a job's current endpoints, and yield them again whenever they change.

        The iterator never ends. It continues through an outage of the master of up to 30 s.
        """
        path = self._job_path(namespace, name) + "/endpoints"
        tolerance = OutageTolerance()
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
        """Yield the changes of each commit after the revision `since`, or from now if `since` is None.

        The first item holds only the revision, and the iterator never ends. It resumes after a broken connection or a
        failover, and raises TooOldError if the master has already dropped the changes that were missed. Without
        `namespace`, it covers every namespace that the token can see.
        """
        tolerance = OutageTolerance()
        begun = False
        while True:
            with tolerance.attempt():
                for news in self._transport.lines("/v1/watch", api.News, since=since, namespace=namespace, job=job):
                    tolerance.reset()
                    if news or not begun:
                        yield news
                    since, begun = news.revision, True
            time.sleep(_POLLING.first_s * 5)

    def why(self, name: str, task: int | None = None, *, namespace: str | None = None) -> api.Explanation:
        """Explain why a job's tasks, or one of them, are pending or were placed where they are."""
        return self._call("GET", self._job_path(namespace, name) + "/why", api.Explanation, task=task)

    def wait(
        self,
        name: str,
        *,
        namespace: str | None = None,
        timeout_s: float | None = None,
        on_progress: Callable[[api.JobSummary], None] | None = None,
    ) -> api.JobSummary:
        """Wait until a job is `settled`, and return its summary. Check `failed` on the summary for the outcome.

        A job is settled when it has ended or failed, is fully healthy, or waits for a promotion or its next scheduled
        run. `on_progress` is called with each summary that is fetched. The wait continues through an outage of the
        master of up to 30 s. Raises WaitTimeoutError after `timeout_s`.
        """
        started_s = time.monotonic()
        tolerance = OutageTolerance()
        pause_s = _POLLING.first_s
        note = "the master is not answering"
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
        """Return a cursor in a task's output, at the start of what is kept or `last_bytes` before its end.

        A task starts a new log each time that it is placed, and `previous` goes back that many logs. `part` selects an
        init step or a sidecar.
        """
        path = f"{self._job_path(namespace, name)}/tasks/{task}/logs"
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
        """Yield a task's standard output and standard error in chunks, in the order in which they were written.

        With `follow`, wait for the task to start and continue until it ends. `previous` and `part` select the log, as
        they do for `log_cursor`.
        """
        cursor = self.log_cursor(name, task, namespace=namespace, previous=previous, part=part)
        tolerance = OutageTolerance()
        follow = follow and not previous
        while True:
            try:
                with tolerance.attempt() if follow else nullcontext():
                    yield from cursor.read()
            except RefusedError:
                # The task has not started, or its machine is unreachable. If the job is missing, `summary` raises.
                if (
                    not follow
                    or self.summary(name, namespace=namespace).ended
                    or task not in self._task_indexes(name, namespace)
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
        """Start a command in a running task, and return an object for its input and output.

        A `command` that is a string is run by `/bin/sh -c`. To give the command a terminal, set `terminal` to a value
        for TERM, and `size` to its rows and columns.
        """
        words = ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)
        path = self._job_path(namespace, name)
        request = api.ExecRequest(words, part, terminal, size and api.TerminalSize(*size))
        session = self._transport.call_once("POST", f"{path}/tasks/{task}/exec", api.ExecSession, request)
        return RemoteCommand(self._transport, f"{path}/exec/{session.id}")

    def _task_indexes(self, name: str, namespace: str | None) -> list[int]:
        return [each.index for each in self.status(name, namespace=namespace).tasks]
