"""What a machine must fetch before it can start a task."""

from msgspec import Struct

from packhorse.model.image import Image
from packhorse.model.parts import Artifact


class Assets(Struct, frozen=True, omit_defaults=True):
    namespace: str
    images: tuple[str, ...] = ()  # as written; the main part's is the first
    pins: dict[str, str] = {}
    artifacts: tuple[Artifact, ...] = ()
    login: str | None = None  # a secret's name
    secret_values: dict[str, bytes] = {}  # sealed until they leave the master

    def pin_of(self, image: str) -> str | None:
        reference = Image.parse(image)
        return str(reference) if reference.digest else self.pins.get(image)

    @property
    def unpinned(self) -> list[str]:
        return [image for image in self.images if not self.pin_of(image)]

    def names(self) -> list[str]:
        """As machines report them."""
        images = [self.pin_of(image) or str(Image.parse(image)) for image in self.images]
        return images + [each.cache_name(self.namespace) for each in self.artifacts]
