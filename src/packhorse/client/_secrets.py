"""The methods of `Client` for secrets."""

from packhorse.client._namespaced import Namespaced
from packhorse.wire import api


class SecretsMixin(Namespaced):
    """Adds the methods for secrets to `Client`."""

    def secrets(self, *, namespace: str | None = None) -> list[api.SecretStatus]:
        """List a namespace's secrets and the jobs that use each. Values are never returned."""
        return self._transport.all_pages(self._namespace_path("secrets", namespace), list[api.SecretStatus])

    def set_secret(self, name: str, value: bytes | str, *, namespace: str | None = None) -> None:
        """Create a secret, or replace its value. Running tasks keep the old value until they are replaced."""
        request = api.SecretRequest(value.encode() if isinstance(value, str) else value)
        self._transport.call("PUT", self._namespace_path("secrets", namespace, name), type(None), request)

    def remove_secret(self, name: str, *, namespace: str | None = None) -> None:
        """Remove a secret that no job uses."""
        self._transport.call("DELETE", self._namespace_path("secrets", namespace, name), type(None))
