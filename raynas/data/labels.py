"""Classes that may be none: marks for a missing label, and second spellings of a name."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from raynas.data.listing import Item, Listing, Reader

_MISSING = {"", "-1", "?", "NA", "N/A", "n/a", "#N/A", "nan", "NaN", "null", "NULL"}
_MISSING |= {"unlabeled", "unlabelled", "Unlabeled", "Unlabelled"}
_MISSING |= {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}  # spreadsheets' errors


class _Selected(Reader):
    """Some of another reader's rows."""

    def __init__(self, reader: Reader, rows: np.ndarray) -> None:
        self._reader, self._rows = reader, rows

    def take(self, rows: np.ndarray) -> Iterator[Item]:
        return self._reader.take(self._rows[rows])

    def name(self, row: int) -> str:
        return self._reader.name(int(self._rows[row]))

    def prepare(self) -> None:
        self._reader.prepare()

    def signature(self) -> bytes:
        return self._reader.signature()


def with_plain_classes(listing: Listing, unlabelled: str | None, spellings: str | None) -> Listing:
    """Apply the two settings. Where one is needed and not given, add an objection to the listing."""
    missing = [label for label, name in enumerate(listing.classes) if name.strip() in _MISSING]
    objections = []
    if missing and unlabelled == "skip":
        listing = _without(listing, missing)
    elif missing and not unlabelled and set(listing.classes) != {"-1", "1"}:
        rows = np.flatnonzero(listing.labels == missing[0])
        objections.append(
            f"the label {listing.classes[missing[0]]!r} of {listing.reader.name(int(rows[0]))} "
            f"({len(rows):,} in all) usually means that there is none; leave such images out with "
            "data.unlabelled=skip, or make them a class with data.unlabelled=keep"
        )
    alike: dict[str, list[int]] = {}
    for label, name in enumerate(listing.classes):
        alike.setdefault(_gist(name), []).append(label)
    several = [labels for labels in alike.values() if len(labels) > 1]
    if several and spellings == "merge":
        listing = _merged(listing, several)
    elif several and not spellings:
        names = " and ".join(repr(listing.classes[label]) for label in several[0])
        objections.append(
            f"the classes {names} differ only in how they are written; make them one with "
            "data.spellings=merge, or keep them apart with data.spellings=keep"
        )
    return replace(listing, objections=(*listing.objections, *objections))


def _gist(name: str) -> str:
    """Return a name without its case, invisible characters, full stop and kind of separator."""
    text = unicodedata.normalize("NFKC", name).casefold()
    text = "".join(c for c in text if unicodedata.category(c) != "Cf").strip().removesuffix(".")
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", text)


def _without(listing: Listing, missing: list[int]) -> Listing:
    rows = np.flatnonzero(~np.isin(listing.labels, missing))
    groups = listing.groups
    kept = replace(
        listing,
        reader=_Selected(listing.reader, rows),
        splits=None if listing.splits is None else listing.splits[rows],
        groups=groups and groups._replace(numbers=groups.numbers[rows]),
        left_out=listing.left_out | {"images without labels": len(listing.labels) - len(rows)},
    )
    return _relabelled(kept, listing.labels[rows])


def _merged(listing: Listing, several: list[list[int]]) -> Listing:
    """Each class takes its most frequent spelling."""
    target, counts = np.arange(len(listing.classes)), np.bincount(listing.labels)
    for labels in several:
        target[labels] = labels[counts[labels].argmax()]
    return _relabelled(listing, target[listing.labels])


def _relabelled(listing: Listing, labels: np.ndarray) -> Listing:
    used, labels = np.unique(labels, return_inverse=True)
    return replace(listing, labels=labels, classes=[listing.classes[label] for label in used])
