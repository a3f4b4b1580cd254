"""Passes the cell's key to a new master through the database, which never holds the key unencrypted."""

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from packhorse.master.crypto.vault import KEY_BYTES, Vault

_LABEL = "parcel"  # Masters of different releases must agree on this text.


class KeyExchange:
    """One master's X25519 key pair. The private key exists only in memory."""

    def __init__(self) -> None:
        self._private = X25519PrivateKey.generate()
        self.public_key = self._private.public_key().public_bytes_raw().hex()

    def wrap(self, key: bytes, public_key: str) -> str:
        """Encrypt the cell's key for the master that has this public key."""
        return f"{self.public_key}.{self._shared_with(public_key).seal(_LABEL, key).hex()}"

    def unwrap(self, wrapped_key: str) -> bytes:
        sender, _, sealed = wrapped_key.partition(".")
        return self._shared_with(sender).open(_LABEL, bytes.fromhex(sealed))

    def _shared_with(self, public_key: str) -> Vault:
        secret = self._private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public_key)))
        return Vault(HKDF(SHA256(), KEY_BYTES, None, _LABEL.encode()).derive(secret))
