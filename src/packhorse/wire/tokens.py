"""Creates and hashes bearer tokens, and defines the join token, which also carries the cell's certificate authority."""

import base64
import hashlib
import secrets
import ssl
from typing import NamedTuple

AGENT_PROTOCOL = "packhorse-agent"
LINK_PROTOCOL = "packhorse-link"
SESSION_KIND = "s"


def new_token(kind: str) -> str:
    return f"ph{kind}_{secrets.token_urlsafe(32)}"


def is_session(token: str) -> bool:
    return token.startswith(f"ph{SESSION_KIND}_")


def fingerprint(authority_pem: str) -> str:
    """Return the SHA-256 hash of a certificate, by which a newcomer can recognise the cell's authority."""
    return "sha256:" + hashlib.sha256(ssl.PEM_cert_to_DER_cert(authority_pem)).hexdigest()


def digest(token: str) -> str:
    """Hash a token. A token has 256 random bits, so a fast hash protects it as well as a slow one would."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class JoinToken(NamedTuple):
    """A join secret with the authority's certificate.

    With it, an agent verifies the master before it sends anything.
    """

    secret: str
    authority_der: bytes

    def __str__(self) -> str:
        return f"{self.secret}.{base64.urlsafe_b64encode(self.authority_der).decode().rstrip('=')}"

    @classmethod
    def parse(cls, text: str) -> "JoinToken":
        secret, _, authority = "".join(text.split()).partition(".")
        try:
            token = cls(secret, base64.urlsafe_b64decode(authority + "=="))
            pinned_context(token.authority_der)
        except (ValueError, ssl.SSLError):
            raise ValueError("this is not a whole join token; copy the master's join-token file again") from None
        return token


def agents_context(authority_der: bytes, *, for_link: bool = False) -> ssl.SSLContext:
    """Return an agent's TLS context.

    Its ALPN names tell the master, before the handshake, that this caller can wait in the agents' queue, and whether it
    wants a link, which a shard can take.
    """
    context = pinned_context(authority_der)
    context.set_alpn_protocols([AGENT_PROTOCOL, *[LINK_PROTOCOL] * for_link, "http/1.1"])
    return context


def pinned_context(authority_der: bytes) -> ssl.SSLContext:
    """Return a TLS context that trusts only the cell's authority.

    That authority signs only masters' certificates, so host names are not checked.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authority_der)
    context.check_hostname = False
    return context
