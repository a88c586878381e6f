"""Labels that may not be classes, and the messages that ask for a task."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from raynas.data.cells import is_missing
from raynas.data.columns import Columns
from raynas.data.listing import Listing
from raynas.data.naming import words
from raynas.data.tags import is_list, split_tags

_NUMBER = re.compile(r"[-+]?[$€£¥]?[-+]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s?(?P<unit>[^\d\s]{1,5})?")
_MEASURES = {"age", "ages", "year", "years", "price", "count", "counts", "weight", "height"}
_FEW = 10  # so many different integers are taken for classes, whichever they are
_YEARS = range(1800, 2100)


def about_masks(what: str, columns: Columns) -> str:
    """Return the message for a source that has masks."""
    return f"{what} seems to hold masks; {_ask(['segmentation'], columns)}"


def about_flags(names: Sequence[str], source: object, columns: Columns) -> str:
    """Return the message for labels in several columns."""
    return (
        f"{source} has its labels in {len(names):,} columns ({_some(names)}); set "
        f"data.label_column to one, or {_ask(['multilabel', 'regression'], columns)}"
    )


def about_classes(listing: Listing, columns: Columns) -> str | None:
    """Return the message for classes that look like measurements or lists of tags, if they do."""
    counts = np.bincount(listing.labels, minlength=len(listing.classes))
    known = {
        name: int(count)
        for name, count in zip(listing.classes, counts, strict=True)
        if not is_missing(name) and name != "-1"
    }
    if _are_measurements(known, listing.label_column or ""):
        what = "measurements"
        tasks = ["regression"]
    elif lists := [name for name in known if is_list(name)]:
        has_numbers = not re.search(r"[^\W\de]", lists[0])
        what = "lists"
        tasks = ["multilabel", "regression"] if has_numbers else ["multilabel"]
    elif _are_tags(list(known)):
        what = "lists of tags"
        tasks = ["multilabel"]
    else:
        return None
    return (
        f"the labels in {listing.label_column!r} look like {what}, but would make {len(known):,} "
        f"classes ({_some(list(known))}); {_ask(tasks, columns)}"
    )


def _ask(tasks: list[str], columns: Columns) -> str:
    def option(task: str) -> str:
        return f'task="{task}" (--task {task})' if columns.from_python else f"--task {task}"

    return f"give {' or '.join(map(option, tasks))}, or {option('classification')} for classes"


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:4])
    return f"{shown}, ..." if len(names) > 4 else shown


def _are_measurements(counts: dict[str, int], column: str) -> bool:
    matches = [match for match in map(_NUMBER.fullmatch, counts) if match]
    # A few cells such as "unknown" or "90+" do not make a column of numbers one of classes.
    if len(matches) <= 0.8 * len(counts):
        return False
    if len(counts) > 2 and not _MEASURES.isdisjoint(words(column)):
        return True
    plain = [match[0] for match in matches if not match["unit"]]
    if not plain:
        return len(counts) > _FEW and len({match["unit"] for match in matches}) == 1
    if not all(re.fullmatch(r"-?\d{1,18}", name) for name in plain):
        return True
    plain.sort(key=int)
    return not _are_ids(np.array(list(map(int, plain))), np.array([counts[n] for n in plain]))


def _are_ids(values: np.ndarray, counts: np.ndarray) -> bool:
    """Tell class numbers from measurements, by the ascending values and how often each occurs."""
    if len(values) <= 2:
        return True
    is_dense = values[0] in (0, 1) and values[-1] - values[0] < 1.25 * len(values)
    if len(values) <= _FEW:
        are_years = values[0] in _YEARS and values[-1] in _YEARS
        return is_dense or not (are_years or np.median(counts) < 2)
    if not is_dense or counts.max() == 1:
        return False
    if counts.min() > 2 or counts.min() == counts.max():
        return True
    # The histogram of a measurement is smooth and thins out. Neighbouring classes are unrelated.
    deviations = counts - counts.mean()
    smoothness = deviations[1:] @ deviations[:-1] / (deviations @ deviations)
    return np.median(counts) > 2 and smoothness < 0.5


def _are_tags(names: list[str]) -> bool:
    """Tell lists such as `haze road` from names such as `golden retriever`.

    Tags combine freely: a list is often another list with more tags, or the lists outnumber the
    tags, which have no fixed place in them.
    """
    if any(re.search(r"\S\s*[;|]\s*\S", name) for name in names):
        return True
    lists = split_tags(names)
    sets = set(map(frozenset, lists))
    uses = Counter(tag for tags in sets for tag in tags)
    several = [tags for tags in sets if len(tags) > 1]
    extended = sum(any(tags - {tag} in sets and uses[tag] > 1 for tag in tags) for tags in several)
    places = {(tag, place) for tags in lists for place, tag in enumerate(tags)}
    move = len(places) > len(uses)
    return bool(several) and (extended >= len(several) / 2 or (move and len(sets) >= len(uses)))
