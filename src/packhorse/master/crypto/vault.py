"""Seals data with the cell's key, which is not in the database, and opens secrets just before they go to a machine."""

import hmac
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import structs

from packhorse.model.assets import Assets
from packhorse.model.order import Desired, Template

KEY_BYTES = 32
_NONCE_BYTES = 12


class WrongKeyError(Exception):
    """The key is malformed, or does not open the data."""


class Vault:
    """Encrypts, decrypts and hashes with one AES-GCM key."""

    def __init__(self, key: bytes) -> None:
        if len(key) != KEY_BYTES:
            raise WrongKeyError
        self.key = key
        self._cipher = AESGCM(key)
        self._hashing_key = hmac.digest(key, b"hashing", "sha256")

    def seal(self, label: str, value: bytes) -> bytes:
        """Encrypt a value.

        The label is authenticated too, so a secret that is copied to another namespace does not open.
        """
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, value, label.encode())

    def open(self, label: str, sealed: bytes) -> bytes:
        try:
            return self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], label.encode())
        except (InvalidTag, ValueError):
            raise WrongKeyError from None

    def hash(self, value: bytes) -> str:
        """Return a keyed hash, from which even a short secret cannot be guessed."""
        return hmac.digest(self._hashing_key, value, "sha256").hex()[:32]

    def opened(self, desired: Desired) -> Desired:
        """Return the orders with every secret in them decrypted."""
        if not (desired.fetch or any(each.template.secret_values or each.template.assets for each in desired.run)):
            return desired
        run = [structs.replace(order, template=self._opened_template(order.template)) for order in desired.run]
        return structs.replace(desired, run=run, fetch=list(map(self._opened_assets, desired.fetch)))

    def _opened_template(self, template: Template) -> Template:
        values = self._values(template.job.namespace, template.secret_values)
        assets = template.assets and self._opened_assets(template.assets)
        return structs.replace(template, secret_values=values, assets=assets)

    def _opened_assets(self, assets: Assets) -> Assets:
        return structs.replace(assets, secret_values=self._values(assets.namespace, assets.secret_values))

    def _values(self, namespace: str, sealed: dict[str, bytes]) -> dict[str, bytes]:
        return {name: self.open(f"{namespace}/{name}", each) for name, each in sealed.items()}
