"""Judges certificates and clocks."""

import time

from packhorse.doctor.finding import Finding, Severity
from packhorse.model.instants import format_instant
from packhorse.model.quantities import format_duration
from packhorse.wire.certificates import validity

_OFF_S, _FAR_OFF_S = 5, 60
_LAST_DAYS_S = 180 * 86_400
_SYNCHRONISE = "Keep time with NTP on both machines: `timedatectl set-ntp true`, or chrony."

RENEW = "A master renews it at half its life. See in its log why it could not, such as a full disk, and restart it."
REPLACE = "Copy ca.pem and join-token from a master again. If those are the same, the cell needs a new authority."


def check_certificate(what: str, certificate: bytes, fix: str) -> Finding:
    try:
        valid, now_s = validity(certificate), time.time()
    except ValueError:
        return Finding("certificate", Severity.FAILED, f"{what} is damaged", fix)
    until = format_instant(valid.until_s)
    if now_s < valid.from_s:
        message = f"{what} is not valid until {format_instant(valid.from_s)}"
        return Finding("certificate", Severity.FAILED, message, _SYNCHRONISE)
    if now_s > valid.until_s:
        return Finding("certificate", Severity.FAILED, f"{what} expired at {until}", fix)
    if valid.until_s - now_s < min(valid.life_s / 4, _LAST_DAYS_S):
        return Finding("certificate", Severity.WARNING, f"{what} expires soon, at {until}", fix)
    return Finding("certificate", Severity.OK, f"{what} is valid until {until}")


def check_clock(url: str, ahead_s: float) -> Finding:
    if abs(ahead_s) < _OFF_S:
        return Finding("clock", Severity.OK, f"this clock is within {_OFF_S}s of that of {url}")
    way = "ahead of" if ahead_s > 0 else "behind"
    message = f"this clock is {format_duration(round(abs(ahead_s)))} {way} that of {url}"
    return Finding("clock", Severity.FAILED if abs(ahead_s) >= _FAR_OFF_S else Severity.WARNING, message, _SYNCHRONISE)
