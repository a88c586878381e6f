"""A source's images, checked and split."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raynas.data.decoding import FULL_RANGE, Range, Size, decode
from raynas.data.images import Images
from raynas.data.listing import Listing, Reader
from raynas.data.naming import printable
from raynas.data.separation import MATES, given_splits, separate
from raynas.data.sessions import MANIFEST
from raynas.data.sources import DataSettings, list_images
from raynas.data.splits import DUPLICATE, TEST, TRAIN, VALIDATION
from raynas.data.streamed import Streamed
from raynas.data.survey import survey_images
from raynas.data.tables import is_table
from raynas.errors import RaynasError

DEFAULT_LONGEST_SIDE = 64
_REGION_SIDE = 128  # of a biometric database's images, at most
_WHOLE_HAND = (284, 384)  # PolyU II's photographs
_FIRST, _RAREST = 7, 3  # classes that a description shows of many
_LONGEST_NAME = 60


@dataclass(frozen=True)
class Dataset:
    images: Images
    classes: list[str]
    reader: Reader
    splits: np.ndarray
    ignored: int
    levels: Range | None = None  # by which 16-bit images were scaled
    left_out: dict[str, int] = field(default_factory=dict)  # how many, by what they are
    notes: Sequence[str] = ()  # further lines of the description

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

    def settled(self) -> dict[str, Any]:
        """Return the `data` settings that loading decided. A run stores them to reopen it alike."""
        return {"size": self.shape[1:], "stream": self.streamed, "range": self.levels}

    def describe(self, sessions: bool = False) -> str:
        """Return a few lines for the terminal, or with `sessions` one line about a database."""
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
        left_out = self.left_out | {"other files": self.ignored}
        text += "".join(f"; {what} left out: {n:,}" for what, n in left_out.items() if n)
        lines = [text] if sessions else [text, self._class_counts(), *self.notes]
        if self.levels and self.levels != FULL_RANGE and not sessions:
            lines.append("16-bit values from {:,} to {:,} become 0 to 255".format(*self.levels))
        return "\n".join(map(printable, lines))

    def _class_counts(self) -> str:
        labels, classes = self.images.labels, self.classes
        counts = np.bincount(labels[self.splits != DUPLICATE], minlength=len(classes))

        def listed(shown: Iterable[int]) -> str:
            return ", ".join(f"{_shown(classes[label])} ({counts[label]:,})" for label in shown)

        if len(classes) <= _FIRST + _RAREST + 2:
            text = listed(range(len(classes)))
        else:
            rarest = listed(np.argsort(counts, kind="stable")[:_RAREST])
            more = len(classes) - _FIRST
            text = f"{listed(range(_FIRST))} and {more:,} more; the rarest: {rarest}"
        unscored = len(classes) - len(np.unique(labels[self.splits == VALIDATION]))
        return f"Classes: {text}" + f"; {unscored:,} without validation images" * bool(unscored)


def _shown(name: str) -> str:
    """Quote a class's name where its ends would not be seen, and shorten a long one."""
    name = name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."
    return name if name and name == name.strip() and "," not in name else repr(name)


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
    """Every image is decoded once, streamed ones too: to find the unreadable and the copies."""
    listing = _listed(settings, passed)
    given = given_splits(listing, settings)
    survey = survey_images(_lazily(listing, settings), settings.stream)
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
    if (splits == TRAIN).sum() < 2 or VALIDATION not in splits:
        summary = dataset.describe().replace("\n", ". ")
        raise RaynasError(f"{settings.source} has too few distinct images: {summary}")
    return dataset


@_plain_errors()
def load_database(settings: DataSettings) -> Dataset:
    """With all of its images, in memory: the first session as TRAIN, and the others as TEST."""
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
    images, classes = Images(pixels, listing.labels), listing.classes
    return Dataset(
        images, classes, listing.reader, splits, listing.ignored, levels, listing.left_out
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


@_plain_errors()
def reopen_dataset(
    settings: DataSettings, channels: int, splits: np.ndarray, passed: Any = None
) -> Dataset:
    """A data set that has been loaded before. Streamed images are not read again."""
    listing = list_images(settings, passed)
    lazy = _lazily(listing, settings)
    if settings.stream:
        dataset = _dataset(listing, replace(lazy, channels=channels), splits, settings.range)
    else:
        survey = survey_images(lazy, settings.stream)
        dataset = _dataset(listing, survey.pixels, splits, survey.levels)
    unused = {"duplicates, conflicts and overlaps": int((splits == DUPLICATE).sum())}
    return replace(dataset, left_out=unused | listing.left_out, notes=["Splits: the run's own"])


def _lazily(listing: Listing, settings: DataSettings) -> Streamed:
    size = settings.size or _default_size(listing)
    rows = np.arange(len(listing.labels))
    return Streamed(listing.reader, rows, size, settings.centre, levels=settings.range)


def _default_size(listing: Listing, longest: int = DEFAULT_LONGEST_SIDE) -> Size:
    reader = listing.reader
    rows = np.unique(np.linspace(0, len(listing.labels) - 1, 33).astype(int))
    items = zip(reader.take(rows), map(reader.name, rows), strict=True)
    size = np.median([decode(*entry).shape[:2] for entry in items], axis=0)
    if not listing.sized:
        size *= min(1, longest / size.max())
    return max(round(size[0]), 1), max(round(size[1]), 1)
