"""When a certificate is valid."""

from typing import NamedTuple

from cryptography import x509

BACKDATED_S = 2 * 86_400  # so that a machine whose clock is behind accepts a new one


class Validity(NamedTuple):
    from_s: float
    until_s: float

    @property
    def life_s(self) -> float:
        span_s = self.until_s - self.from_s
        return span_s - BACKDATED_S if span_s > BACKDATED_S else span_s


def validity(certificate: bytes) -> Validity:
    """Of one in DER, or of the first in PEM. Raises ValueError."""
    load = x509.load_pem_x509_certificate if b"-----BEGIN" in certificate else x509.load_der_x509_certificate
    loaded = load(certificate)
    return Validity(loaded.not_valid_before_utc.timestamp(), loaded.not_valid_after_utc.timestamp())
