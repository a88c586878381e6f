"""A source's images, checked and split."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raynas.data.decoding import FULL_RANGE, Range, Size, decode
from raynas.data.images import Images
from raynas.data.listing import Kind, Listing, Reader
from raynas.data.mask_classes import find_mask_values
from raynas.data.masks import IGNORED, Masks
from raynas.data.naming import printable
from raynas.data.separation import MATES, given_splits, separate
from raynas.data.sessions import MANIFEST
from raynas.data.sources import DataSettings, list_images
from raynas.data.splits import DUPLICATE, SPLIT_NAMES, TEST, TRAIN, VALIDATION
from raynas.data.streamed import Streamed
from raynas.data.summaries import describe_classes, describe_masks, describe_numbers, describe_tags
from raynas.data.survey import survey_images
from raynas.data.tables import is_table
from raynas.errors import RaynasError

DEFAULT_LONGEST_SIDE = 64
_REGION_SIDE = 128  # of a biometric database's images, at most
_WHOLE_HAND = (284, 384)  # PolyU II's photographs
_NOUNS = {"classes": "classes", "numbers": "outputs", "tags": "tags", "masks": "classes of pixels"}


class Outline(NamedTuple):
    """A source's counts, and what a few of its images show.

    Attributes:
        sizes: Each one's height and width.
        tones: The share of their values at each level, from 0 to 255.
    """

    images: int
    outputs: int
    channels: int
    sizes: np.ndarray
    tones: np.ndarray


@dataclass(frozen=True)
class Dataset:
    """A source's images with their targets, and the split of each."""

    images: Images
    classes: list[str]  # the names of the classes, outputs, tags or mask values
    reader: Reader
    splits: np.ndarray
    ignored: int
    levels: Range | None = None  # by which 16-bit images were scaled
    left_out: dict[str, int] = field(default_factory=dict)  # how many, by what they are
    notes: Sequence[str] = ()  # further lines of the description
    kind: Kind = "classes"
    pixel_counts: np.ndarray | None = None  # of each value in the masks, if they have been read

    @property
    def shape(self) -> tuple[int, int, int]:
        """Return an image's channels, height and width. A mask is no channel of it."""
        _, height, width, channels = self.images.pixels.shape
        return (channels - 1 if self.images.masked else channels), height, width

    @property
    def streamed(self) -> bool:
        return isinstance(self.images.pixels, Streamed)

    def names(self) -> Iterator[str]:
        return map(self.reader.name, range(len(self.images)))

    def split(self, split: int) -> Images:
        return self.images[self.splits == split]

    def split_table(self) -> pa.Table:
        """Return each image's `name` and the name of its `split`, in the order of the source."""
        names = pa.array(self.names(), pa.string())
        return pa.table({"name": names, "split": pa.array(SPLIT_NAMES).take(self.splits)})

    def fingerprint(self) -> str:
        """Return a digest of the images, their targets and their splits."""
        pixels = self.images.pixels
        labels = self.images.labels
        digest = hashlib.sha256(
            pixels.data if isinstance(pixels, np.ndarray) else self.reader.signature()
        )
        if isinstance(pixels, Streamed) and pixels.masks:
            digest.update(pixels.masks.reader.signature() + ",".join(self.classes).encode())
        digest.update(labels.astype("<i8" if labels.ndim == 1 else "<f4").tobytes())
        digest.update(self.splits.astype("<i8").tobytes())
        return digest.hexdigest()

    def settled(self) -> dict[str, Any]:
        """Return the `data` settings that loading decided. A run stores them to reopen it alike."""
        settled = {"size": self.shape[1:], "stream": self.streamed, "range": self.levels}
        return settled | {"mask_values": tuple(self.classes)} if self.images.masked else settled

    def describe(self, sessions: bool = False) -> str:
        """Return a few lines for the terminal, or with `sessions` one line about a database."""
        counts = np.bincount(self.splits, minlength=DUPLICATE + 1)
        noun = _NOUNS[self.kind] if len(self.classes) > 1 else _NOUNS[self.kind].removesuffix("s")
        text = (
            f"{counts[TRAIN]:,} training, {counts[VALIDATION]:,} validation and {counts[TEST]:,} "
            f"test images of {'x'.join(map(str, self.shape))} "
            f"{'in' if self.kind == 'classes' else 'with'} {len(self.classes):,} {noun}"
        )
        if self.streamed:
            text += ", streamed"
        if sessions:
            text = (
                f"{len(self.classes):,} identities, with {counts[TRAIN]:,} images in the first "
                f"session and {counts[TEST]:,} later"
            )
        left_out = self.left_out | {"other files": self.ignored}
        text += "".join(f"; {what} left out: {n:,}" for what, n in left_out.items() if n)
        lines = [text] if sessions else [text, self._describe_targets(), *self.notes]
        if self.levels and self.levels != FULL_RANGE and not sessions:
            lines.append("16-bit values from {:,} to {:,} become 0 to 255".format(*self.levels))
        return "\n".join(map(printable, lines))

    def _describe_targets(self) -> str:
        if self.kind == "masks":
            return describe_masks(self.classes, self.pixel_counts)
        labels = self.images.labels[self.splits != DUPLICATE]
        if self.kind == "numbers":
            return describe_numbers(self.classes, labels)
        describe = describe_tags if self.kind == "tags" else describe_classes
        return describe(self.classes, labels, self.images.labels[self.splits == VALIDATION])


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Keep the control characters in users' names out of messages."""
    try:
        yield
    except RaynasError as error:
        error.args = (printable(str(error)),)
        raise


@_plain_errors()
def load_dataset(settings: DataSettings, seed: int, passed: Any = None) -> Dataset:
    """Return a source's images, checked and split.

    Every image is decoded once, even if it is streamed, to find unreadable ones and copies.
    """
    listing = _listed(settings, passed)
    given = given_splits(listing, settings)
    lazy = _lazily(listing, settings)
    survey = survey_images(lazy, settings.stream)
    if settings.layout:
        _check_sessions_apart(listing, survey.digests)
    splits, left_out, notes = separate(listing, given, survey, settings, seed)
    if settings.layout and (np.bincount(listing.labels[splits == VALIDATION]) >= MATES).sum() < 2:
        raise RaynasError(
            "a search validates within the first session, and so needs identities with three "
            f"or more images in it; {settings.source} has under two"
        )
    dataset = _dataset(listing, survey.pixels, splits, survey.levels)
    dataset = replace(dataset, left_out=left_out | listing.left_out, notes=notes)
    if listing.masks:
        dataset = _with_masks(dataset, lazy, listing.masks, settings)
    if (splits == TRAIN).sum() < 2 or VALIDATION not in splits:
        summary = dataset.describe().replace("\n", ". ")
        raise RaynasError(f"{settings.source} has too few distinct images: {summary}")
    _check_targets_vary(dataset)
    return dataset


def _check_targets_vary(dataset: Dataset) -> None:
    """Refuse targets from which nothing can be learnt."""
    labels = dataset.images.labels[dataset.splits == TRAIN]
    if dataset.kind == "numbers":
        for output in np.flatnonzero((labels == labels[0]).all(0)):
            raise RaynasError(
                f"{dataset.classes[output]!r} is {labels[0, output]:g} for every training image; "
                "set data.label_column to the columns that vary"
            )
    if dataset.kind == "tags" and (labels == labels[0]).all():
        raise RaynasError("every training image has the same tags; set data.label_column to others")
    counts = dataset.pixel_counts
    if counts is not None and np.count_nonzero(counts[:IGNORED]) < 2:
        raise RaynasError(
            f"under two of the mask values {','.join(dataset.classes)} are in the masks as they "
            "are loaded; correct data.mask_values, or raise data.size"
        )


def _with_masks(
    dataset: Dataset, lazy: Streamed, reader: Reader, settings: DataSettings
) -> Dataset:
    """Return the data set with each pixel's class as a last channel. Every mask is read."""
    masks = Masks(reader, settings.mask_values or find_mask_values(lazy, reader))
    pixels = dataset.images.pixels
    counts = np.zeros(IGNORED + 1, int)
    if isinstance(pixels, Streamed):
        pixels = replace(pixels, masks=masks)
    else:
        pixels = np.pad(pixels, [(0, 0), (0, 0), (0, 0), (0, 1)])
    for row, mask in enumerate(lazy.each_mask(masks)):
        counts += np.bincount(mask.ravel(), minlength=len(counts))
        if isinstance(pixels, np.ndarray):
            pixels[row, ..., -1:] = mask
    images = replace(dataset.images, pixels=pixels)
    return replace(dataset, images=images, classes=list(masks.values), pixel_counts=counts)


@_plain_errors()
def load_database(settings: DataSettings) -> Dataset:
    """Return a whole database in memory. Its first session is TRAIN, and the others TEST."""
    if not settings.layout and is_table(settings.source):
        settings = settings.model_copy(update={"layout": MANIFEST})
    listing = _listed(settings)
    size = settings.size or _default_size(listing, _REGION_SIDE)
    survey = survey_images(_lazily(listing, settings.model_copy(update={"size": size})), False)
    _check_sessions_apart(listing, survey.digests)
    assert listing.splits is not None
    return _dataset(listing, survey.pixels, listing.splits, survey.levels)


def _dataset(
    listing: Listing, pixels: np.ndarray | Streamed, splits: np.ndarray, levels: Range | None
) -> Dataset:
    return Dataset(
        Images(pixels, listing.labels, masked=listing.kind == "masks"),
        listing.classes,
        listing.reader,
        splits,
        listing.ignored,
        levels,
        listing.left_out,
        kind=listing.kind,
    )


def _listed(settings: DataSettings, passed: Any = None) -> Listing:
    listing = list_images(settings, passed)
    if listing.objections:
        raise RaynasError(listing.objections[0])
    if settings.group_column and not (listing.groups and listing.groups.column):
        raise RaynasError(
            f"{settings.source} has no column {settings.group_column!r}; leave data.group_column "
            "out, or give a table that has it"
        )
    count = len(listing.classes)
    if listing.kind == "classes" and count < 2:
        raise RaynasError(f"there must be at least 2 classes; {settings.source} has {count}")
    if not listing.labels.size:
        raise RaynasError(f"no image in {settings.source} has a label")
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


@_plain_errors()
def reopen_dataset(
    settings: DataSettings, channels: int, splits: np.ndarray, passed: Any = None
) -> Dataset:
    """Return a data set that has been loaded before. Streamed images are not read again."""
    listing = list_images(settings, passed)
    lazy = _lazily(listing, settings)
    if settings.stream:
        pixels = replace(lazy, channels=channels)
        if listing.masks:
            values = settings.mask_values or find_mask_values(lazy, listing.masks)
            pixels = replace(pixels, masks=Masks(listing.masks, values))
            listing = replace(listing, classes=list(values))
        dataset = _dataset(listing, pixels, splits, settings.range)
    else:
        survey = survey_images(lazy, settings.stream)
        dataset = _dataset(listing, survey.pixels, splits, survey.levels)
        if listing.masks:
            dataset = _with_masks(dataset, lazy, listing.masks, settings)
    unused = {"duplicates, conflicts and overlaps": int((splits == DUPLICATE).sum())}
    return replace(dataset, left_out=unused | listing.left_out, notes=["Splits: the run's own"])


def _lazily(listing: Listing, settings: DataSettings) -> Streamed:
    size = settings.size or _default_size(listing)
    rows = np.arange(len(listing.labels))
    return Streamed(listing.reader, rows, size, settings.centre, levels=settings.range)


@_plain_errors()
def outline(settings: DataSettings, passed: Any = None) -> Outline:
    """Return what can be told of a source without decoding more than a few of its images."""
    listing = _listed(settings, passed)
    shapes, tones = [], np.zeros(256)
    for image in _some_images(listing):
        shapes.append(image.shape)
        tones += np.bincount(image.ravel(), minlength=len(tones)) / image.size
    sizes = np.array([shape[:2] for shape in shapes])
    channels = max(shape[2] for shape in shapes)
    return Outline(len(listing.labels), len(listing.classes), channels, sizes, tones / tones.sum())


def _some_images(listing: Listing) -> Iterator[np.ndarray]:
    reader = listing.reader
    rows = np.unique(np.linspace(0, len(listing.labels) - 1, 33).astype(int))
    return map(decode, reader.take(rows), map(reader.name, rows))


def _default_size(listing: Listing, longest: int = DEFAULT_LONGEST_SIDE) -> Size:
    size = np.median([image.shape[:2] for image in _some_images(listing)], axis=0)
    if not listing.sized:
        size *= min(1, longest / size.max())
    return max(round(size[0]), 1), max(round(size[1]), 1)
