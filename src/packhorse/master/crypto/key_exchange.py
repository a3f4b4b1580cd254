"""Passes the cell's key to a new master through the database, which never holds it in the clear."""

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from packhorse.master.crypto.vault import KEY_BYTES, Vault

_LABEL = "parcel"


class KeyExchange:
    """Its private key is only ever in memory."""

    def __init__(self) -> None:
        self._private = X25519PrivateKey.generate()
        self.address = self._private.public_key().public_bytes_raw().hex()

    def wrap(self, key: bytes, address: str) -> str:
        return f"{self.address}.{self._shared_with(address).seal(_LABEL, key).hex()}"

    def unwrap(self, parcel: str) -> bytes:
        sender, _, sealed = parcel.partition(".")
        return self._shared_with(sender).open(_LABEL, bytes.fromhex(sealed))

    def _shared_with(self, address: str) -> Vault:
        secret = self._private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(address)))
        return Vault(HKDF(SHA256(), KEY_BYTES, None, _LABEL.encode()).derive(secret))
