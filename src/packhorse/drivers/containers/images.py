"""Pulls images, records them in the asset cache, and deletes the images that this agent pulled."""

import asyncio
import contextlib
import hashlib
import re
from functools import partial
from itertools import accumulate, zip_longest

import msgspec

from packhorse.drivers.containers import refusals
from packhorse.drivers.containers.engine import EngineClient, EngineError, Json
from packhorse.drivers.containers.logins import login_header
from packhorse.drivers.disk.asset_cache import AssetCache
from packhorse.drivers.sandbox import CannotStartError, StatusCallback
from packhorse.model.assets import Assets
from packhorse.model.backoff import Backoff
from packhorse.model.image import DIGEST, Image
from packhorse.model.inventory import MAX_CACHED, CachedAsset, Layer
from packhorse.supervisor.retention import AssetEntry

_QUIET_S = 3600.0  # Podman says nothing while a layer downloads
_RETRIES = 2
_BACKOFF = Backoff(first_s=1.0, longest_s=4.0, growth=4.0)


class _RefusedError(CannotStartError):
    """The registry has answered that the image does not exist, or that this caller may not have it."""


class Images:
    """The images in one engine. An image that needed a login is available only to namespaces that have provided one."""

    def __init__(self, engine: EngineClient, cache: AssetCache) -> None:
        self._engine = engine
        self._cache = cache
        # By id: the images that something else put on the machine, and that no task has used.
        self.found: dict[str, CachedAsset] = {}

    async def resolve(self, assets: Assets, image: str, tell: StatusCallback) -> str:
        """Return the pin for the image that a tag currently means: a digest, or the id of a locally built image."""
        reference = Image.parse(image)
        local = await self._usable(assets, str(reference))
        made_here = local is not None and not _digests(local, reference)
        if not made_here:
            try:
                await self._pull(assets, reference, tell, patient=local is None)
            except _RefusedError:
                if not (made_here := local is not None and self._may_be_made_here(local)):
                    raise
            except CannotStartError:  # the registry is out of reach, so it cannot check a login either
                if local is None or login_header(assets, reference.registry):
                    raise
        found = await self._inspect(str(reference))
        digests = [] if made_here else _digests(found, reference)
        pin = str(min(digests)) if digests else found["Id"]
        await self._note(found, pin, str(reference))
        return pin

    async def fetch(self, assets: Assets, image: str, tell: StatusCallback) -> None:
        """Make sure that the engine has the image, by its pin if it has one."""
        if (pin := assets.pin_of(image)) is None:
            await self.resolve(assets, image, tell)
            return
        async with self._cache.evicting:
            if found := await self._usable(assets, pin):
                await self._note(found, pin)
                return
        if re.fullmatch(DIGEST, pin):
            raise CannotStartError(f"{image} was built on another machine, and is in no registry; push it to one")
        await self._pull(assets, Image.parse(pin), tell, patient=True)

    async def survey(self) -> set[str]:
        """Return the ids of all the engine's images, and update `found`."""
        listed, found = await self._engine.call("GET", "/images/json") or (), {}
        for image in (image for image in listed[:MAX_CACHED] if image["Id"] not in self._cache.items):
            with contextlib.suppress(EngineError, CannotStartError):  # it has just been deleted
                known = self.found.get(image["Id"])
                layers = known.layers if known else await self._layers_of(await self._inspect(image["Id"]))
                found[image["Id"]] = CachedAsset(_names(image)[:MAX_CACHED], layers[:MAX_CACHED])
        self.found = found
        return {each["Id"] for each in listed}

    async def remove(self, item: AssetEntry) -> bool:
        """Delete an image that this agent pulled, and return whether its cache entry can be dropped.

        Deletion is never forced, so an image that any container uses stays.
        """
        if not item.ours or (found := await self._engine.find(f"/images/{item.key}/json")) is None:
            return True
        tags = found.get("RepoTags") or []
        if any(str(Image.parse(tag)) not in item.names for tag in tags):  # somebody else has tagged it
            return True
        try:
            for name in (*tags, item.key):
                if await self._engine.find(f"/images/{name}/json"):
                    await self._engine.call("DELETE", f"/images/{name}")
        except EngineError:
            return False
        return True

    async def _usable(self, assets: Assets, name: str) -> Json | None:
        """Inspect a local image.

        Return None if it is absent, or needed a login that this namespace has not provided.
        """
        found = await self._engine.find(f"/images/{name}/json")
        item = self._cache.items.get(found["Id"]) if found else None
        return None if item and not item.open_to(assets.namespace) else found

    def _may_be_made_here(self, image: Json) -> bool:
        item = self._cache.items.get(image["Id"])
        return self._engine.facts.digests_local_images and not (item and item.ours)

    async def _inspect(self, name: str) -> Json:
        if (found := await self._engine.find(f"/images/{name}/json")) is None:
            raise CannotStartError(
                f"the engine has no {name}, though it reported no error in pulling it", displaced=True
            )
        return found

    async def _pull(self, assets: Assets, image: Image, tell: StatusCallback, *, patient: bool) -> None:
        login = login_header(assets, image.registry)
        tell(f"pulling {image}")
        retries = _RETRIES if patient else 0
        for tries in range(1, retries + 2):
            try:
                await self._cache.shared(
                    (image, login, assets.namespace),
                    partial(self._pull_once, image, login, assets.namespace),
                )
                return
            except EngineError as error:
                displaced = refusals.is_machines_at_pull(error)
                if tries > retries or not displaced or refusals.is_shortage(error):
                    fix = f"check the secret {assets.login}" if login else "check its name, or add container.login"
                    hint = f"; {fix}" if refusals.is_denied(error) else ""
                    kind = _RefusedError if refusals.is_registrys_refusal(error) else CannotStartError
                    raise kind(f"could not pull {image}: {error}{hint}", displaced=displaced) from None
                await asyncio.sleep(_BACKOFF.pause_s(tries))

    async def _pull_once(self, image: Image, login: str | None, namespace: str) -> AssetEntry:
        before = {each["Id"] for each in await self._engine.call("GET", "/images/json") or ()}
        # Without a tag, an engine pulls every one.
        query = {"fromImage": str(image)} if image.digest else {"fromImage": image.repository, "tag": image.tag}
        headers = {"X-Registry-Auth": login} if login else {}
        async with self._engine.stream("POST", "/images/create", quiet_s=_QUIET_S, headers=headers, **query) as reply:
            async for line in reply.aiter_lines():
                with contextlib.suppress(msgspec.DecodeError):  # the status was 200 before anything could go wrong
                    news = msgspec.json.decode(line, type=Json)
                    if failure := news.get("errorDetail") or news.get("error"):
                        raise EngineError(reply.status_code, msgspec.json.encode(failure))
        found = await self._inspect(str(image))
        is_new = found["Id"] not in before and found["Id"] not in self._cache.items
        item = await self._note(found, str(image), ours=is_new)
        if not item.open_to(namespace) and not self._engine.facts.is_podman:
            # Docker serves a digest that it knows without asking the registry, so the pull has proved nothing.
            async with self._engine.stream("GET", f"/distribution/{image}/json", quiet_s=60, headers=headers):
                pass
        if (login and is_new) or item.private_to:
            item.private_to = sorted({*item.private_to, namespace})
        return self._cache.put(item)

    async def _note(self, found: Json, *names: str, ours: bool = False) -> AssetEntry:
        if found["Id"] not in self._cache.items:
            layers = await self._layers_of(found)
            new = AssetEntry(key=found["Id"], is_image=True, names=[], layers=layers, used_at=0, ours=ours)
            self._cache.items.setdefault(new.key, new)
        return self._cache.put(self._cache.items[found["Id"]], *names)

    async def _layers_of(self, found: Json) -> tuple[Layer, ...]:
        return _layers(found, await self._engine.call("GET", f"/images/{found['Id']}/history"))


def _digests(image: Json, reference: Image) -> list[Image]:
    """Return the image's digests in the reference's repository."""
    return [each for each in map(Image.parse, image.get("RepoDigests") or ()) if each[:2] == reference[:2]]


def _names(listed: Json) -> tuple[str, ...]:
    names = [listed["Id"]]
    for text in (*(listed.get("RepoTags") or ()), *(listed.get("RepoDigests") or ())):
        with contextlib.suppress(ValueError):  # such as <none>:<none>
            names.append(str(Image.parse(text)))
    return tuple(names)


def _layers(image: Json, history: list[Json]) -> tuple[Layer, ...]:
    """Return the image's layers, with their sizes from its history.

    The history lists sizes newest first, but does not say which of its empty steps made a layer. So above an empty
    layer, each layer is given the size of the next one.
    """
    chain = accumulate(image["RootFS"].get("Layers") or [image["Id"]], lambda below, layer: f"{below} {layer}")
    ids = [hashlib.sha256(each.encode()).hexdigest()[:20] for each in chain]
    sizes = [step["Size"] for step in reversed(history or ()) if step["Size"] > 0]
    if not 0 < len(sizes) <= len(ids):
        sizes = [0] * (len(ids) - 1) + [image["Size"]]
    return tuple(Layer(str(name), size) for name, size in zip_longest(ids, sizes, fillvalue=0))
