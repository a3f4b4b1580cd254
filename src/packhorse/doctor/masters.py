"""Calls each master by itself: whether it answers, leads, can be trusted, and has the time that this machine has."""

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

from packhorse.doctor.dates import RENEW, check_certificate, check_clock
from packhorse.doctor.finding import Finding, Severity, together
from packhorse.model.quantities import format_duration
from packhorse.wire.api import LEADER_HEADER, ErrorReply

_DATE_LAGS_S = 2.0  # the header has whole seconds, and is written once a second
_OUT_OF_DATE, _OTHER_NAME = (9, 10), (62, 64)  # OpenSSL's X509_V_ERR codes
_START = "Start the master, see that its --listen is not only on loopback, and open its port in the firewalls between."


class MasterReply(NamedTuple):
    status: int
    error: str | None  # None if the body is not a master's refusal
    is_well: bool
    leader: str  # if a standby passed the request on
    certificate: bytes | None
    ahead_s: float | None  # the least by which this clock may be ahead of the master's


class Masters(NamedTuple):
    findings: list[Finding]
    serving: list[str]  # those that can be trusted with a token


def ask(url: str, path: str, context: ssl.SSLContext, timeout_s: float, token: str = "") -> MasterReply:
    """Raises OSError."""
    parts = urlsplit(url)
    connection = partial(http.client.HTTPSConnection, context=context)
    try:
        opening = connection if parts.scheme == "https" else http.client.HTTPConnection
        line = opening(parts.netloc.rpartition("@")[2], timeout=timeout_s)
    except http.client.InvalidURL as failure:
        raise ConnectionError("this is not a host's name") from failure
    try:
        line.connect()
        certificate = line.sock.getpeercert(binary_form=True) if isinstance(line.sock, ssl.SSLSocket) else None
        sent_s = time.time()
        line.request("GET", parts.path + path, headers={"Authorization": f"Bearer {token}"} if token else {})
        reply = line.getresponse()
        body, ahead_s, error = reply.read(65_536), None, None
    except http.client.HTTPException as failure:
        raise ConnectionError("it does not speak HTTP") from failure
    finally:
        line.close()
    with contextlib.suppress(ValueError):
        theirs_s = parsedate_to_datetime(reply.getheader("Date", "")).timestamp()
        ahead_s = max(sent_s - theirs_s - _DATE_LAGS_S, 0) + min(time.time() - theirs_s, 0)
    with contextlib.suppress(msgspec.DecodeError):
        error = msgspec.json.decode(body, type=ErrorReply).error
    is_well = reply.status == 200 and body.startswith(b'{"status":"ok"')
    return MasterReply(reply.status, error, is_well, reply.getheader(LEADER_HEADER, ""), certificate, ahead_s)


def check_masters(urls: Sequence[str], context: ssl.SSLContext | None, timeout_s: float) -> Masters:
    """Without a context, there is nothing to verify them by."""
    found = together({url: partial(_check, url, context, timeout_s) for url in urls}, timeout_s)
    masters = Masters([], [])
    for url, each in found.items():
        masters.findings.extend(each.findings if each else [_silent(url, timeout_s)])
        masters.serving.extend(each.serving if each else ())
    return masters


def _silent(url: str, timeout_s: float) -> Finding:
    return Finding("master", Severity.FAILED, f"{url} gave no answer in {format_duration(timeout_s)}", _START)


def _check(url: str, context: ssl.SSLContext | None, timeout_s: float) -> Masters:
    """One that cannot be trusted is asked again unverified, with no token, since its dates often say why."""
    distrust = None
    try:
        try:
            answer = ask(url, "/healthz", context or _unverified(), timeout_s)
        except ssl.SSLCertVerificationError as error:
            answer, distrust = ask(url, "/healthz", _unverified(), timeout_s), error
    except TimeoutError:
        return Masters([_silent(url, timeout_s)], [])
    except ssl.SSLError:
        return Masters([Finding("master", Severity.FAILED, f"{url} does not speak TLS", "Check the port.")], [])
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        return Masters([Finding("master", Severity.FAILED, f"cannot reach {url}: {reason}", _START)], [])
    findings = [_role(url, answer)]
    if answer.certificate:
        findings += [_trust(url, distrust, is_verified=context is not None)]
        findings += [check_certificate(f"the certificate of {url}", answer.certificate, RENEW)]
    if answer.ahead_s is not None:
        findings += [check_clock(url, answer.ahead_s)]
    return Masters(findings, [url] if answer.is_well and context and not distrust else [])


def _role(url: str, answer: MasterReply) -> Finding:
    if answer.is_well:
        return Finding(
            "master", Severity.OK, f"{url} " + (f"stands by for {answer.leader}" if answer.leader else "leads")
        )
    if answer.error is None:
        message = f"{url} answered {answer.status}, and not as a Packhorse master does"
        return Finding("master", Severity.FAILED, message, "Check the host and the port.")
    fix = "An election takes seconds. If this lasts, mend the database; the masters' logs say what is wrong with it."
    return Finding("master", Severity.FAILED, f"{url} cannot serve: {answer.error}", fix)


def _trust(url: str, error: ssl.SSLCertVerificationError | None, *, is_verified: bool) -> Finding:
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
