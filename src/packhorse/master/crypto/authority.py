"""Creates the cell's certificate authority, and issues the certificates that masters serve."""

import ipaddress
import socket
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from packhorse.files import SetupError
from packhorse.wire.certificates import BACKDATED_S

_AUTHORITY_LIFE = timedelta(days=20 * 365)
_CLOCK_SLACK = timedelta(seconds=BACKDATED_S)
_USAGES = (
    "digital_signature content_commitment key_encipherment data_encipherment key_agreement key_cert_sign "
    "crl_sign encipher_only decipher_only"
)


class Authority:
    """The cell's certificate authority, loaded from PEM text that holds its key and its certificate."""

    def __init__(self, pem: bytes) -> None:
        key = load_pem_private_key(pem, None)
        self._certificate = x509.load_pem_x509_certificate(pem)
        assert isinstance(key, ec.EllipticCurvePrivateKey), "`new_authority` made it"
        self._key = key

    @property
    def pem(self) -> bytes:
        return self._certificate.public_bytes(Encoding.PEM)

    @property
    def der(self) -> bytes:
        return self._certificate.public_bytes(Encoding.DER)

    def issue(self, names: Iterable[str], life_s: float) -> bytes:
        """Return a new key and certificate, in PEM, for these names and for this host's own names and addresses."""
        key = ec.generate_private_key(ec.SECP256R1())
        hosts = [_general_name(name) for name in dict.fromkeys([*names, *_own_names()])]
        certificate = (
            _builder(_name("Packhorse master"), self._certificate.subject, key, timedelta(seconds=life_s))
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage("digital_signature"), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return _pem(key, certificate)


def new_authority() -> bytes:
    """Return the key and the certificate of a new authority, in PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name(f"Packhorse cell {x509.random_serial_number() % 2**32:08x}")
    builder = (
        _builder(name, name, key, _AUTHORITY_LIFE)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_usage("key_cert_sign", "crl_sign"), critical=True)
    )
    return _pem(key, builder.sign(key, hashes.SHA256()))


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, life: timedelta
) -> x509.CertificateBuilder:
    start = datetime.now(UTC) - _CLOCK_SLACK
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
    builder = builder.not_valid_before(start).not_valid_after(start + _CLOCK_SLACK + life)
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _usage(*allowed: str) -> x509.KeyUsage:
    return x509.KeyUsage(**{usage: usage in allowed for usage in _USAGES.split()})


def _pem(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()) + certificate.public_bytes(Encoding.PEM)


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        pass
    try:
        return x509.DNSName(host.encode("idna").decode())
    except ValueError:
        raise SetupError(f"{host!r} is not a host name or address") from None


def _own_names() -> list[str]:
    interfaces = (each for addresses in psutil.net_if_addrs().values() for each in addresses)
    addresses = [
        each.address.partition("%")[0] for each in interfaces if each.family in (socket.AF_INET, socket.AF_INET6)
    ]
    return ["localhost", "127.0.0.1", "::1", socket.gethostname(), *addresses]
