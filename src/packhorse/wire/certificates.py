"""Reads the period in which a certificate is valid."""

from typing import NamedTuple

from cryptography import x509

BACKDATED_S = 2 * 86_400  # Certificates are backdated, so that a machine with a slow clock accepts a new one.


class Validity(NamedTuple):
    """The period in which a certificate is valid, in seconds since 1970."""

    from_s: float
    until_s: float

    @property
    def life_s(self) -> float:
        """The certificate's lifetime, without the backdating."""
        span_s = self.until_s - self.from_s
        return span_s - BACKDATED_S if span_s > BACKDATED_S else span_s


def validity(certificate: bytes) -> Validity:
    """Return the validity of a DER certificate, or of the first certificate in PEM text.

    Raise ValueError if it is malformed.
    """
    load = x509.load_pem_x509_certificate if b"-----BEGIN" in certificate else x509.load_der_x509_certificate
    loaded = load(certificate)
    return Validity(loaded.not_valid_before_utc.timestamp(), loaded.not_valid_after_utc.timestamp())
