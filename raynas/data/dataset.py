"""A source's images, checked and split."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raynas.data.decoding import Size, decode
from raynas.data.images import Images, Streamed
from raynas.data.listing import Listing, Reader
from raynas.data.sources import DataSettings, list_images
from raynas.data.splits import DUPLICATE, TEST, TRAIN, VALIDATION, assign_splits
from raynas.errors import RaynasError
from raynas.machine import total_memory
from raynas.seeds import stream

DEFAULT_LONGEST_SIDE = 64
_REGION_SIDE = 128  # of a biometric database's images, at most
_WHOLE_HAND = (284, 384)  # PolyU II's photographs


@dataclass(frozen=True)
class Dataset:
    images: Images
    classes: list[str]
    reader: Reader
    splits: np.ndarray
    ignored: int

    @property
    def shape(self) -> tuple[int, int, int]:
        _, height, width, channels = self.images.pixels.shape
        return channels, height, width

    @property
    def streamed(self) -> bool:
        return isinstance(self.images.pixels, Streamed)

    def names(self) -> Iterator[str]:
        return map(self.reader.name, range(len(self.images)))

    def split(self, split: int) -> Images:
        return self.images[self.splits == split]

    def fingerprint(self) -> str:
        pixels = self.images.pixels
        digest = hashlib.sha256(
            pixels.data if isinstance(pixels, np.ndarray) else self.reader.signature()
        )
        digest.update(np.stack([self.images.labels, self.splits]).astype("<i8").data)
        return digest.hexdigest()

    def describe(self, sessions: bool = False) -> str:
        counts = np.bincount(self.splits, minlength=DUPLICATE + 1)
        text = (
            f"{counts[TRAIN]:,} training, {counts[VALIDATION]:,} validation and {counts[TEST]:,} "
            f"test images of {'x'.join(map(str, self.shape))} in {len(self.classes):,} classes"
        ) + ", streamed" * self.streamed
        if sessions:
            text = (
                f"{len(self.classes):,} identities, with {counts[TRAIN]:,} images in the first "
                f"session and {counts[TEST]:,} later"
            )
        left_out = {"duplicates": counts[DUPLICATE], "other files": self.ignored}
        return text + "".join(f"; {what} left out: {n:,}" for what, n in left_out.items() if n)


def load_dataset(settings: DataSettings, seed: int, passed: Any = None) -> Dataset:
    """Every image is decoded once, streamed ones too: to find the unreadable and the duplicates."""
    listing = _listed(settings, passed)
    classes, labels = listing.classes, listing.labels
    given = np.full(len(labels), TRAIN) if listing.splits is None else listing.splits
    if settings.val_is_test:
        if TEST in given or VALIDATION not in given:
            raise RaynasError("data.val_is_test needs a source with a `val` split and no `test`")
        given = np.where(given == VALIDATION, TEST, given)
    if len(untrained := np.setdiff1d(labels, labels[given == TRAIN])):
        raise RaynasError(f"class '{classes[untrained[0]]}' has held-out images but none in train")
    pixels, digests = _survey(_lazily(listing, settings), settings.stream)
    fractions = {VALIDATION: settings.validation, TEST: settings.test}
    mates = 2 if settings.layout else 0  # validation images are matched with each other
    splits = assign_splits(digests, labels, given, fractions, stream(seed, "splits"), mates)
    if settings.layout:
        _check_sessions_apart(listing, digests)
        if (np.bincount(labels[splits == VALIDATION]) >= mates).sum() < 2:
            raise RaynasError(
                "a search validates within the first session, and so needs identities with three "
                f"or more images in it; {settings.source} has under two"
            )
    dataset = Dataset(Images(pixels, labels), classes, listing.reader, splits, listing.ignored)
    if (splits == TRAIN).sum() < 2 or VALIDATION not in splits:
        raise RaynasError(f"{settings.source} has too few distinct images: {dataset.describe()}")
    return dataset


def load_database(settings: DataSettings) -> Dataset:
    """With all of its images, in memory: the first session as TRAIN, and the others as TEST."""
    listing = _listed(settings)
    size = settings.size or _default_size(listing, _REGION_SIDE)
    pixels, digests = _survey(_lazily(listing, settings.model_copy(update={"size": size})), False)
    _check_sessions_apart(listing, digests)
    assert listing.splits is not None
    images = Images(pixels, listing.labels)
    return Dataset(images, listing.classes, listing.reader, listing.splits, listing.ignored)


def _listed(settings: DataSettings, passed: Any = None) -> Listing:
    listing = list_images(settings, passed)
    if (count := len(listing.classes)) < 2:
        raise RaynasError(f"there must be at least 2 classes; {settings.source} has {count}")
    if settings.layout == "polyu2" and _default_size(listing, 2048) == _WHOLE_HAND:
        raise RaynasError(
            f"{settings.source} holds whole hands of 384x284; cut out the palms' regions first"
        )
    return listing


def _check_sessions_apart(listing: Listing, digests: np.ndarray) -> None:
    first, later = (np.flatnonzero(listing.splits == split) for split in (TRAIN, TEST))
    _, here, there = np.intersect1d(digests[first], digests[later], return_indices=True)
    if len(here):
        one, other = map(listing.reader.name, (first[here[0]], later[there[0]]))
        raise RaynasError(f"{one} and {other} are the same image in both sessions; remove one")


def reopen_dataset(
    settings: DataSettings, channels: int, splits: np.ndarray, passed: Any = None
) -> Dataset:
    """A data set that has been loaded before. Streamed images are not read again."""
    listing = list_images(settings, passed)
    pixels: np.ndarray | Streamed = replace(_lazily(listing, settings), channels=channels)
    if not settings.stream:
        pixels, _ = _survey(_lazily(listing, settings), settings.stream)
    images = Images(pixels, listing.labels)
    return Dataset(images, listing.classes, listing.reader, splits, listing.ignored)


def _lazily(listing: Listing, settings: DataSettings) -> Streamed:
    size = settings.size or _default_size(listing)
    return Streamed(listing.reader, np.arange(len(listing.labels)), size, settings.centre)


def _default_size(listing: Listing, longest: int = DEFAULT_LONGEST_SIDE) -> Size:
    reader = listing.reader
    rows = np.unique(np.linspace(0, len(listing.labels) - 1, 33).astype(int))
    items = zip(reader.take(rows), map(reader.name, rows), strict=True)
    size = np.median([decode(*entry).shape[:2] for entry in items], axis=0)
    if not listing.sized:
        size *= min(1, longest / size.max())
    return max(round(size[0]), 1), max(round(size[1]), 1)


def _survey(lazy: Streamed, streamed: bool | None) -> tuple[np.ndarray | Streamed, np.ndarray]:
    """The pixels, with one channel only if every image is grey, and a digest of each image."""
    needed, memory = np.prod(lazy.shape), total_memory()
    fits = needed <= memory / 4  # the driver, the object store and a trainer each hold a copy
    if streamed is False and not fits:
        raise RaynasError(
            f"the images take {needed / 1e9:.1f} GB, over a quarter of this machine's "
            f"{memory / 1e9:.0f} GB; lower data.size, or leave data.stream out"
        )
    kept = fits and not streamed
    pixels = np.empty((len(lazy.rows) if kept else 1, *lazy.shape[1:]), np.uint8)
    digests, channels = np.empty(len(lazy.rows), "S16"), 1
    for row, image in enumerate(lazy.each()):
        pixels[row * kept] = image
        digests[row] = hashlib.sha256(pixels[row * kept]).digest()[:16]
        channels = max(channels, image.shape[2])
    if kept:
        return np.ascontiguousarray(pixels[..., :channels]), digests
    return replace(lazy, channels=channels), digests
