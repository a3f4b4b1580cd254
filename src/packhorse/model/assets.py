"""Defines assets: the images and artifacts that a machine must fetch before it can start a task."""

from msgspec import Struct

from packhorse.model.image import Image
from packhorse.model.parts import Artifact


class Assets(Struct, frozen=True, omit_defaults=True):
    """The images and artifacts of one job version, and the login that is needed to pull the images."""

    namespace: str
    images: tuple[str, ...] = ()  # as the job file writes them; the main part's image comes first
    pins: dict[str, str] = {}  # for each image, the digest that its tag has been resolved to
    artifacts: tuple[Artifact, ...] = ()
    login: str | None = None  # the name of the secret that holds the registry login
    secret_values: dict[str, bytes] = {}  # by name; they stay encrypted until they leave the master

    def pin_of(self, image: str) -> str | None:
        """Return the image's reference by digest, or None if its tag has not been resolved yet."""
        reference = Image.parse(image)
        return str(reference) if reference.digest else self.pins.get(image)

    @property
    def unpinned(self) -> list[str]:
        return [image for image in self.images if not self.pin_of(image)]

    def names(self) -> list[str]:
        """Return the names under which machines list these assets in their inventories."""
        images = [self.pin_of(image) or str(Image.parse(image)) for image in self.images]
        return images + [each.cache_name(self.namespace) for each in self.artifacts]
