"""Which images a new run leaves out, and which it keeps on one side of the split."""

from typing import NamedTuple

import numpy as np

from raynas.data.copies import find_copies
from raynas.data.listing import Listing
from raynas.data.sources import DataSettings
from raynas.data.splits import (
    DUPLICATE,
    SPLIT_NAMES,
    TEST,
    TRAIN,
    VALIDATION,
    assign_splits,
    conflicting,
    straying,
    without_duplicates,
)
from raynas.data.strata import strata
from raynas.data.survey import Survey
from raynas.errors import RaynasError
from raynas.seeds import stream

MATES = 2  # of each identity in a database's validation images, which are matched with each other
_NAMED = 3  # conflicts that a message names


class Separation(NamedTuple):
    splits: np.ndarray
    left_out: dict[str, int]
    notes: list[str]


def given_splits(listing: Listing, settings: DataSettings) -> np.ndarray:
    """Return the source's own splits, in which every class must have training images."""
    labels = listing.class_indices
    given = np.full(len(labels), TRAIN) if listing.splits is None else listing.splits
    if settings.val_is_test:
        if TEST in given or VALIDATION not in given:
            raise RaynasError("data.val_is_test needs a source with a `val` split and no `test`")
        given = np.where(given == VALIDATION, TEST, given)
    untrained = np.setdiff1d(labels, labels[given == TRAIN])
    if len(untrained):
        example = listing.reader.name(int(np.argmax(labels == untrained[0])))
        raise RaynasError(
            f"{_named(listing, untrained[0])} has held-out images but none in train; add "
            f"some, or remove those such as {example}"
        )
    return given


def separate(
    listing: Listing, given: np.ndarray, survey: Survey, settings: DataSettings, seed: int
) -> Separation:
    """Return each image's split, with what was left out and notes for the user.

    A database is split by its sessions, so neither groups nor copies are sought in it.
    """
    labels = listing.class_indices
    none = np.full(len(given), -1)
    splits = without_duplicates(survey.digests, given)
    left_out: dict[str, int] = {}
    notes = []
    conflicts = conflicting(survey.digests, _distinct_targets(listing))
    left_out["duplicates"] = int((np.delete(splits, conflicts) == DUPLICATE).sum())

    def leave_out(rows: np.ndarray, what: str, way_out: str) -> None:
        trained = np.unique(labels[splits == TRAIN])
        splits[rows] = DUPLICATE
        left_out[what] = left_out.get(what, 0) + len(rows)
        for label in np.setdiff1d(trained, labels[splits == TRAIN])[:1]:
            example = listing.reader.name(int(rows[labels[rows] == label][0]))
            raise RaynasError(
                f"{_named(listing, label)} has nothing to train on but {what}, such as "
                f"{example}; {way_out}"
            )

    if len(conflicts):
        examples = _examples(listing, survey.digests, conflicts)
        lost = set(labels[conflicts]) - set(np.delete(labels, conflicts))
        if listing.kind == "classes":
            cause = "are in two classes"
            way_out = "keep each image in one class"
        else:
            cause = f"have different {listing.kind}"
            way_out = "keep one row for each image"
        if lost or len(conflicts) > settings.conflicts * len(labels):
            otherwise = "" if lost else ", or leave them all out with data.conflicts=1"
            raise RaynasError(
                f"{len(conflicts):,} images have conflicting labels, since the same pixels "
                f"{cause}: {examples}; {way_out}{otherwise}"
            )
        leave_out(conflicts, "images with conflicting labels", way_out)
        notes.append(f"Conflicting labels: {examples}")
    for label in np.setdiff1d(labels, labels[splits == TRAIN])[:1]:
        raise RaynasError(
            f"every training image of {_named(listing, label)} is also held out; remove "
            "the copies from one side"
        )

    by_groups = listing.groups if settings.groups and not settings.layout else None
    groups = by_groups.numbers if by_groups else none
    copies = none
    if settings.copies and not settings.layout:
        copies = find_copies(survey.thumbnails, np.flatnonzero(splits != DUPLICATE), labels)
        notes += _check_copies_agree(listing, copies, settings)
    of_copies = "copies of held-out images", "remove those, or set data.copies=false"
    leave_out(
        straying(groups, splits),
        "images of held-out groups",
        "keep each group in one split, or set data.groups=false if these are no groups",
    )
    leave_out(straying(copies, splits), *of_copies)

    # Copies do not join two groups, as a few blank frames would then chain all patients together.
    sets = np.where(groups >= 0, groups, np.where(copies >= 0, copies + groups.max() + 1, -1))
    shares = {VALIDATION: settings.validation, TEST: settings.test}
    fractions = {split: share for split, share in shares.items() if split not in given}
    least = MATES if settings.layout else 0
    splits = assign_splits(splits, strata(listing), sets, fractions, stream(seed, "splits"), least)
    leave_out(straying(copies, splits), *of_copies)

    kept = []
    if by_groups and (count := _count(groups, splits)):
        _check_enough(splits, listing, fractions, f"{count:,} groups from {by_groups.origin}")
        kept.append(f"{count:,} groups from {by_groups.origin}")
    if count := _count(copies, splits):
        kept.append(f"{count:,} sets of resized or re-encoded copies")
    if not settings.layout:
        notes.append(_grouping(kept, settings))
    return Separation(splits, left_out, notes)


def _named(listing: Listing, label: int) -> str:
    return f"class '{listing.classes[label]}'" if listing.kind == "classes" else "the data"


def _distinct_targets(listing: Listing) -> np.ndarray:
    """Return a number for each image, which images with the same target share."""
    if listing.labels.ndim == 1:
        return listing.labels
    return np.unique(listing.labels, axis=0, return_inverse=True)[1].ravel()


def _check_copies_agree(listing: Listing, copies: np.ndarray, settings: DataSettings) -> list[str]:
    """Return a note on copies that have two labels, and refuse a class that is mostly such.

    They are not left out, since a small difference, such as a defect, may be what the label marks.
    """
    labels = listing.class_indices
    rows = np.flatnonzero(copies >= 0)
    rows = rows[conflicting(copies[rows], labels[rows])]
    if not len(rows):
        return []
    examples = _examples(listing, copies, rows)
    shares = np.bincount(labels[rows], minlength=len(listing.classes)) / np.bincount(labels)
    if shares.max() > max(settings.conflicts, 0.5):
        raise RaynasError(
            f"most of class '{listing.classes[shares.argmax()]}' are copies of images with a "
            f"conflicting label: {examples}; keep each image in one class, or set data.conflicts=1 "
            "if they truly differ"
        )
    return [f"Nearly identical, with different labels: {examples}"]


def _examples(listing: Listing, digests: np.ndarray, conflicts: np.ndarray) -> str:
    alike = np.split(
        conflicts, np.flatnonzero(digests[conflicts][1:] != digests[conflicts][:-1]) + 1
    )
    texts = []
    for rows in alike[:_NAMED]:
        first = np.unique(listing.labels[rows], axis=0, return_index=True)[1]
        pair = rows[first][:2].tolist()
        texts.append(
            " and ".join(f"{listing.reader.name(row)} ({listing.target_text(row)})" for row in pair)
        )
    if len(alike) > _NAMED:
        texts.append(f"and {len(alike) - _NAMED:,} more")
    return ", ".join(texts)


def _count(sets: np.ndarray, splits: np.ndarray) -> int:
    """Return the number of sets, or 0 if none has two images in use."""
    sizes = np.bincount(sets[(sets >= 0) & (splits != DUPLICATE)])
    return int((sizes > 0).sum()) if (sizes > 1).any() else 0


def _check_enough(
    splits: np.ndarray, listing: Listing, fractions: dict[int, float], groups: str
) -> None:
    """Refuse groups that leave a held-out split with nothing to tell apart."""
    targets = np.arange(len(splits)) if listing.masks else _distinct_targets(listing)
    wanted = {"classes": "classes", "masks": "images"}.get(listing.kind, "different targets")
    for split, fraction in fractions.items():
        if fraction and len(np.unique(targets[splits == split])) < 2:
            raise RaynasError(
                f"the {groups} are too few to give the {SPLIT_NAMES[split]} split two {wanted}, as "
                "each group stays in one split; add groups, or set data.groups=false if a "
                "group's images are independent of each other"
            )


def _grouping(kept: list[str], settings: DataSettings) -> str:
    text = f"kept together in one split: {'; '.join(kept)}"
    text = text if kept else "none, so images are split one by one"
    off = [f"data.{name}=false" for name in ("groups", "copies") if not getattr(settings, name)]
    return f"Groups: {text} ({', '.join(off)})" if off else f"Groups: {text}"
