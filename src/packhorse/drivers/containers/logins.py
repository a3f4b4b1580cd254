"""Turns a job's registry secret into the header that an engine wants."""

import base64

import msgspec

from packhorse.drivers.sandbox import CannotStartError
from packhorse.model.assets import Assets
from packhorse.model.image import Image, registry_name


class _Entry(msgspec.Struct):
    auth: bytes = b""  # USER:PASSWORD, in base 64
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _DockerConfig(msgspec.Struct):
    auths: dict[str, _Entry]


def login_header(assets: Assets, registry: str) -> str | None:
    """Return the X-Registry-Auth header for this registry, or None if the job has no login for it.

    A login is sent only to its own registry. A bare USER:PASSWORD is for the registry of the main image.
    """
    if (secret := assets.secret_values.get(assets.login or "")) is None:
        return None
    try:
        if (text := secret.decode("utf-8-sig").strip()).startswith("{"):
            entries = msgspec.json.decode(text, type=_DockerConfig).auths
        else:
            entries = {Image.parse(assets.images[0]).registry: _Entry(text.encode())}
        entry = next((each for address, each in entries.items() if registry_name(address) == registry), None)
        if entry is None:
            return None
        user, password = entry.auth.decode().split(":", 1) if entry.auth else (entry.username, entry.password)
    except (msgspec.DecodeError, ValueError):
        raise CannotStartError(f"the secret {assets.login} must hold USER:PASSWORD, or Docker's config.json") from None
    login = {"username": user, "password": password, "identitytoken": entry.identitytoken, "serveraddress": registry}
    # Engines ignore a login in any other variant of base 64.
    return base64.urlsafe_b64encode(msgspec.json.encode(login)).decode()
