"""Checks each master separately: whether it answers, whether it leads, its certificate and its clock."""

import contextlib
import http.client
import ssl
import time
from collections.abc import Sequence
from email.utils import parsedate_to_datetime
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec

from packhorse.doctor.dates import FIX_SERVER_CERTIFICATE, check_certificate, check_clock
from packhorse.doctor.finding import Finding, Severity, run_concurrently
from packhorse.model.quantities import format_duration
from packhorse.wire.api import LEADER_HEADER, ErrorReply

_DATE_LAGS_S = 2.0  # the Date header has whole seconds, and the master updates it once a second
_OUT_OF_DATE, _OTHER_NAME = (9, 10), (62, 64)  # OpenSSL's X509_V_ERR codes
_FIX_UNREACHABLE = (
    "Start the master, see that its --listen is not only on loopback, and open its port in the firewalls between."
)


class MasterReply(NamedTuple):
    """What one request to a master revealed."""

    status: int
    error: str | None  # None if the body is not a master's refusal
    is_healthy: bool
    leader: str  # the leader's address, if a standby forwarded the request
    certificate: bytes | None
    ahead_s: float | None  # how far this clock is certainly ahead of the master's, or behind it if negative


class MasterFindings(NamedTuple):
    """The results of checking one or more masters."""

    findings: list[Finding]
    serving: list[str]  # the masters that are healthy and verified, so that a token may be sent to them


def fetch(url: str, path: str, context: ssl.SSLContext, timeout_s: float, token: str = "") -> MasterReply:
    """Send one GET to one master, without retries. Raises OSError if there is no HTTP reply."""
    parts = urlsplit(url)
    secure = partial(http.client.HTTPSConnection, context=context)
    try:
        connection_class = secure if parts.scheme == "https" else http.client.HTTPConnection
        connection = connection_class(parts.netloc.rpartition("@")[2], timeout=timeout_s)
    except http.client.InvalidURL as failure:
        raise ConnectionError("this is not a host's name") from failure
    try:
        connection.connect()
        certificate = (
            connection.sock.getpeercert(binary_form=True) if isinstance(connection.sock, ssl.SSLSocket) else None
        )
        sent_s = time.time()
        connection.request("GET", parts.path + path, headers={"Authorization": f"Bearer {token}"} if token else {})
        reply = connection.getresponse()
        body = reply.read(65_536)
    except http.client.HTTPException as failure:
        raise ConnectionError("it does not speak HTTP") from failure
    finally:
        connection.close()
    ahead_s = error = None
    with contextlib.suppress(ValueError):
        master_time_s = parsedate_to_datetime(reply.getheader("Date", "")).timestamp()
        ahead_s = max(sent_s - master_time_s - _DATE_LAGS_S, 0) + min(time.time() - master_time_s, 0)
    with contextlib.suppress(msgspec.DecodeError):
        error = msgspec.json.decode(body, type=ErrorReply).error
    is_healthy = reply.status == 200 and body.startswith(b'{"status":"ok"')
    return MasterReply(reply.status, error, is_healthy, reply.getheader(LEADER_HEADER, ""), certificate, ahead_s)


def check_masters(urls: Sequence[str], context: ssl.SSLContext | None, timeout_s: float) -> MasterFindings:
    """Check all the masters concurrently. If `context` is None, their certificates are not verified."""
    found = run_concurrently({url: partial(_check_master, url, context, timeout_s) for url in urls}, timeout_s)
    masters = MasterFindings([], [])
    for url, result in found.items():
        masters.findings.extend(result.findings if result else [_silent(url, timeout_s)])
        masters.serving.extend(result.serving if result else ())
    return masters


def _silent(url: str, timeout_s: float) -> Finding:
    return Finding("master", Severity.FAILED, f"{url} gave no answer in {format_duration(timeout_s)}", _FIX_UNREACHABLE)


def _check_master(url: str, context: ssl.SSLContext | None, timeout_s: float) -> MasterFindings:
    """Check one master.

    If its certificate cannot be verified, ask again without verification and without a token. The certificate's dates
    and the master's clock often explain the failure.
    """
    verify_error = None
    try:
        try:
            answer = fetch(url, "/healthz", context or _unverified(), timeout_s)
        except ssl.SSLCertVerificationError as error:
            answer, verify_error = fetch(url, "/healthz", _unverified(), timeout_s), error
    except TimeoutError:
        return MasterFindings([_silent(url, timeout_s)], [])
    except ssl.SSLError:
        return MasterFindings([Finding("master", Severity.FAILED, f"{url} does not speak TLS", "Check the port.")], [])
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        return MasterFindings(
            [Finding("master", Severity.FAILED, f"cannot reach {url}: {reason}", _FIX_UNREACHABLE)], []
        )
    findings = [_check_role(url, answer)]
    if answer.certificate:
        findings += [_check_trust(url, verify_error, is_verified=context is not None)]
        findings += [check_certificate(f"the certificate of {url}", answer.certificate, FIX_SERVER_CERTIFICATE)]
    if answer.ahead_s is not None:
        findings += [check_clock(url, answer.ahead_s)]
    return MasterFindings(findings, [url] if answer.is_healthy and context and not verify_error else [])


def _check_role(url: str, answer: MasterReply) -> Finding:
    if answer.is_healthy:
        return Finding(
            "master", Severity.OK, f"{url} " + (f"stands by for {answer.leader}" if answer.leader else "leads")
        )
    if answer.error is None:
        message = f"{url} answered {answer.status}, and not as a Packhorse master does"
        return Finding("master", Severity.FAILED, message, "Check the host and the port.")
    fix = "An election takes seconds. If this lasts, mend the database; the masters' logs say what is wrong with it."
    return Finding("master", Severity.FAILED, f"{url} cannot serve: {answer.error}", fix)


def _check_trust(url: str, error: ssl.SSLCertVerificationError | None, *, is_verified: bool) -> Finding:
    if not is_verified:
        return Finding("tls", Severity.NOTE, f"{url} was not verified", "Give the cell's join token with --token-file.")
    if error is None:
        return Finding("tls", Severity.OK, f"{url} is verified")
    fix = "It is of another cell. Check the address, or copy ca.pem or join-token from its directory again."
    if error.verify_code in _OUT_OF_DATE:
        fix = "Mend the certificate or the clock, whichever has failed here too."
    elif error.verify_code in _OTHER_NAME:
        fix = f"Start the master with --advertise {urlsplit(url).hostname}."
    return Finding("tls", Severity.FAILED, f"{url} cannot be trusted: {error.verify_message.rstrip('.')}", fix)


def _unverified() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
