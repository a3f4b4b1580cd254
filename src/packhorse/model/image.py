"""Parses references to container images."""

import re
from typing import NamedTuple

DEFAULT_REGISTRY = "docker.io"
DIGEST = r"sha256:[0-9a-f]{64}"

_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REGISTRY = r"[A-Za-z0-9][A-Za-z0-9.-]*(?::[0-9]{1,5})?"
_REST = re.compile(rf"({_COMPONENT}(?:/{_COMPONENT})*)(?::(\w[\w.-]{{0,127}}))?(?:@({DIGEST}))?", re.ASCII)
_LONGEST = 450


class Image(NamedTuple):
    """A reference to an image, with every default filled in, so that two spellings of one image are equal."""

    registry: str
    path: str
    tag: str
    digest: str  # a reference has either a tag or a digest, and the other is empty

    @classmethod
    def parse(cls, text: str) -> "Image":
        first, slash, rest = text[:_LONGEST].partition("/")
        registry, rest = (first, rest) if slash and (set(first) & set(".:") or first == "localhost") else ("", text)
        found = _REST.fullmatch(rest) if len(text) <= _LONGEST else None
        if found is None or (registry and not re.fullmatch(_REGISTRY, registry)):
            raise ValueError(f"{text[:70]!r} is not an image; write [REGISTRY/]NAME[:TAG], with the name in lower case")
        registry, (path, tag, digest) = registry_name(registry), found.groups("")
        path = f"library/{path}" if registry == DEFAULT_REGISTRY and "/" not in path else path
        return cls(registry, path, "" if digest else tag or "latest", digest)

    @property
    def repository(self) -> str:
        return f"{self.registry}/{self.path}"

    def __str__(self) -> str:
        return f"{self.repository}@{self.digest}" if self.digest else f"{self.repository}:{self.tag}"


def registry_name(address: str) -> str:
    """Return a registry's canonical name, given its host or a URL as in Docker's config.json."""
    host = address.rpartition("://")[2].partition("/")[0].lower()
    return DEFAULT_REGISTRY if host in ("", "index.docker.io", "registry-1.docker.io") else host


def is_pin(text: str, image: str) -> bool:
    """Whether `text` can pin the image.

    A pin is the image's repository with a digest, or the bare id of an image that is in no registry.
    """
    return re.fullmatch(rf"({re.escape(Image.parse(image).repository)}@)?{DIGEST}", text) is not None
