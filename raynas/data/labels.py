"""Classes that may be none: marks for a missing label, and second spellings of a name."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from raynas.data.cells import is_missing
from raynas.data.listing import Item, Listing, Reader

_UNLABELLED = "images without labels"


class _Selected(Reader):
    """Some of another reader's rows."""

    def __init__(self, reader: Reader, rows: np.ndarray) -> None:
        self._reader = reader
        self._rows = rows

    def take(self, rows: np.ndarray) -> Iterator[Item]:
        return self._reader.take(self._rows[rows])

    def name(self, row: int) -> str:
        return self._reader.name(int(self._rows[row]))

    def prepare(self) -> None:
        self._reader.prepare()

    def signature(self) -> bytes:
        return self._reader.signature()


def with_plain_labels(listing: Listing, unlabelled: str | None, spellings: str | None) -> Listing:
    """Return the listing with the two settings applied, or with an objection that asks for one."""
    if listing.kind == "numbers":
        return without_rows(listing, np.isnan(listing.labels).any(1), _UNLABELLED)
    if listing.kind == "classes":
        listing = _without_missing(listing, unlabelled)
    return _with_one_spelling(listing, spellings)


def without_rows(listing: Listing, dropped: np.ndarray, what: str) -> Listing:
    """Return the listing without the rows where `dropped` is true. They are counted as `what`."""
    if not dropped.any():
        return listing
    rows = np.flatnonzero(~dropped)
    groups = listing.groups
    kept = replace(
        listing,
        reader=_Selected(listing.reader, rows),
        labels=listing.labels[rows],
        splits=None if listing.splits is None else listing.splits[rows],
        groups=groups and groups._replace(numbers=groups.numbers[rows]),
        left_out=listing.left_out | {what: int(dropped.sum())},
    )
    return _relabelled(kept, kept.labels) if kept.kind == "classes" else kept


def _without_missing(listing: Listing, unlabelled: str | None) -> Listing:
    names = map(str.strip, listing.classes)
    missing = [label for label, name in enumerate(names) if is_missing(name) or name == "-1"]
    objections = []
    if missing and unlabelled == "skip":
        listing = without_rows(listing, np.isin(listing.labels, missing), _UNLABELLED)
    elif missing and not unlabelled and set(listing.classes) != {"-1", "1"}:
        rows = np.flatnonzero(listing.labels == missing[0])
        objections.append(
            f"the label {listing.classes[missing[0]]!r} of {listing.reader.name(int(rows[0]))} "
            f"({len(rows):,} in all) usually means that there is none; leave such images out with "
            "data.unlabelled=skip, or make them a class with data.unlabelled=keep"
        )
    return replace(listing, objections=(*listing.objections, *objections))


def _with_one_spelling(listing: Listing, spellings: str | None) -> Listing:
    objections = []
    alike: dict[str, list[int]] = {}
    for label, name in enumerate(listing.classes):
        alike.setdefault(_gist(name), []).append(label)
    several = [labels for labels in alike.values() if len(labels) > 1]
    if several and spellings == "merge":
        merge = _merged_tags if listing.kind == "tags" else _merged
        listing = merge(listing, several)
    elif several and not spellings:
        names = " and ".join(repr(listing.classes[label]) for label in several[0])
        objections.append(
            f"the {listing.kind} {names} differ only in how they are written; make them one with "
            "data.spellings=merge, or keep them apart with data.spellings=keep"
        )
    return replace(listing, objections=(*listing.objections, *objections))


def _gist(name: str) -> str:
    """Return a name without its case, invisible characters, full stop and kind of separator."""
    text = unicodedata.normalize("NFKC", name).casefold()
    text = "".join(c for c in text if unicodedata.category(c) != "Cf").strip().removesuffix(".")
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", text)


def _merged_tags(listing: Listing, several: list[list[int]]) -> Listing:
    """Return the listing with each tag under its most frequent spelling."""
    labels = listing.labels.copy()
    kept = np.ones(len(listing.classes), bool)
    for tags in several:
        commonest = tags[labels[:, tags].sum(0).argmax()]
        labels[:, commonest] = labels[:, tags].max(1)
        kept[tags] = np.equal(tags, commonest)
    names = [listing.classes[tag] for tag in np.flatnonzero(kept)]
    return replace(listing, labels=np.ascontiguousarray(labels[:, kept]), classes=names)


def _merged(listing: Listing, several: list[list[int]]) -> Listing:
    """Return the listing with each class under its most frequent spelling."""
    target = np.arange(len(listing.classes))
    counts = np.bincount(listing.labels)
    for labels in several:
        target[labels] = labels[counts[labels].argmax()]
    return _relabelled(listing, target[listing.labels])


def _relabelled(listing: Listing, labels: np.ndarray) -> Listing:
    used, labels = np.unique(labels, return_inverse=True)
    return replace(listing, labels=labels, classes=[listing.classes[label] for label in used])
