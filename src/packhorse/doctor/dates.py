"""Checks the validity of certificates, and the difference between clocks."""

import time

from packhorse.doctor.finding import Finding, Severity
from packhorse.model.instants import format_instant
from packhorse.model.quantities import format_duration
from packhorse.wire.certificates import validity

_SKEW_WARNING_S, _SKEW_FAILURE_S = 5, 60
_LONGEST_EXPIRY_WARNING_S = 180 * 86_400
_FIX_CLOCK = "Keep time with NTP on both machines: `timedatectl set-ntp true`, or chrony."

FIX_SERVER_CERTIFICATE = (
    "A master renews it at half its life. See in its log why it could not, such as a full disk, and restart it."
)
FIX_AUTHORITY = "Copy ca.pem and join-token from a master again. If those are the same, the cell needs a new authority."


def check_certificate(what: str, certificate: bytes, fix: str) -> Finding:
    """Check a certificate's dates. Warn in the last quarter of its life, but no earlier than 180 days before the end.

    `what` names the certificate in the message.
    """
    try:
        valid = validity(certificate)
    except ValueError:
        return Finding("certificate", Severity.FAILED, f"{what} is damaged", fix)
    now_s = time.time()
    until = format_instant(valid.until_s)
    if now_s < valid.from_s:
        message = f"{what} is not valid until {format_instant(valid.from_s)}"
        return Finding("certificate", Severity.FAILED, message, _FIX_CLOCK)
    if now_s > valid.until_s:
        return Finding("certificate", Severity.FAILED, f"{what} expired at {until}", fix)
    if valid.until_s - now_s < min(valid.life_s / 4, _LONGEST_EXPIRY_WARNING_S):
        return Finding("certificate", Severity.WARNING, f"{what} expires soon, at {until}", fix)
    return Finding("certificate", Severity.OK, f"{what} is valid until {until}")


def check_clock(url: str, ahead_s: float) -> Finding:
    """Check this machine's clock, which is `ahead_s` ahead of the clock of the master at `url`."""
    if abs(ahead_s) < _SKEW_WARNING_S:
        return Finding("clock", Severity.OK, f"this clock is within {_SKEW_WARNING_S}s of that of {url}")
    direction = "ahead of" if ahead_s > 0 else "behind"
    message = f"this clock is {format_duration(round(abs(ahead_s)))} {direction} that of {url}"
    return Finding(
        "clock", Severity.FAILED if abs(ahead_s) >= _SKEW_FAILURE_S else Severity.WARNING, message, _FIX_CLOCK
    )
