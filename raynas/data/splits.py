"""Stratified, seeded splits that share no image and no group."""

import numpy as np

TRAIN, VALIDATION, TEST, DUPLICATE = range(4)
SPLIT_NAMES = ("train", "validation", "test", "duplicate")  # the last is every image left out


def without_duplicates(digests: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Return splits that use only one of identical images, a held-out one if there is any."""
    splits = np.full(len(given), DUPLICATE)
    order = np.argsort(-given, kind="stable")  # test, validation, training
    kept = order[np.unique(digests[order], return_index=True)[1]]
    splits[kept] = given[kept]
    return splits


def conflicting(digests: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the rows whose pixels occur with two labels, with identical images side by side."""
    _, first, images = np.unique(digests, return_index=True, return_inverse=True)
    rows = np.flatnonzero(np.isin(images, images[labels != labels[first][images]]))
    return rows[np.argsort(first[images[rows]], kind="stable")]


def straying(sets: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Return the rows whose set has images in a split that is held out further. -1 is no set."""
    rows = np.flatnonzero((sets >= 0) & (splits != DUPLICATE))
    sides = np.full(sets.max() + 1, TRAIN)
    np.maximum.at(sides, sets[rows], splits[rows])
    return rows[splits[rows] < sides[sets[rows]]]


def assign_splits(
    splits: np.ndarray,
    labels: np.ndarray,
    sets: np.ndarray,
    fractions: dict[int, float],
    rng: np.random.Generator,
    least: int = 0,
) -> np.ndarray:
    """Return the splits with those in `fractions` taken from training, and each set whole.

    Every class keeps at least one training image, and otherwise gives `least` or more to each
    split.
    """
    training = splits == TRAIN
    splits = splits.copy()
    bound = training & (sets >= 0)
    bound[bound] = np.bincount(sets[bound])[sets[bound]] > 1
    placed = _place_sets(splits, labels, np.where(bound, sets, -1), fractions, rng)
    owed = dict.fromkeys(fractions, 0.0)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero((labels == label) & training & ~bound))
        spare = members if placed[TRAIN, label] else members[1:]
        for split, fraction in fractions.items():
            if in_sets := placed[:, label].sum():
                wanted = max(round(fraction * (in_sets + len(members))), 1)
                count = max(wanted - placed[split, label], 0)
            else:
                owed[split] += fraction * len(members)  # remainders carry to the next class
                count = min(max(round(owed[split]), least), len(spare))
                owed[split] = min(owed[split] - count, 0.5)
            splits[spare[:count]] = split
            spare = spare[count:]
    return splits


def _place_sets(
    splits: np.ndarray,
    labels: np.ndarray,
    sets: np.ndarray,
    fractions: dict[int, float],
    rng: np.random.Generator,
) -> np.ndarray:
    """Move each set to the split that its classes fill least, and return [split, class] counts.

    A class's last sets go to the splits that still lack it, training first.
    """
    classes = labels.max() + 1
    placed = np.zeros((DUPLICATE, classes), int)
    rows = np.flatnonzero(sets >= 0)
    if not len(rows):
        return placed
    shares = {TRAIN: 1 - sum(fractions.values())} | {s: f for s, f in fractions.items() if f}
    sides = np.array(list(shares))
    totals = np.bincount(labels[splits == TRAIN], minlength=classes)
    targets = np.outer(list(shares.values()), totals)
    rows = rows[np.argsort(sets[rows], kind="stable")]
    members = np.split(rows, np.flatnonzero(np.diff(sets[rows])) + 1)
    contents = [np.unique(labels[each], return_counts=True) for each in members]
    left = totals - np.bincount(labels[rows], minlength=classes)  # sets and single images to come
    left += np.bincount(np.concatenate([kinds for kinds, _ in contents]), minlength=classes)
    # Sets that would overfill a held-out split go first, while training has room for them.
    bulk = np.array([(counts / totals[kinds]).max() for kinds, counts in contents])
    bulk[bulk <= min(shares.values())] = 0
    for index in np.lexsort((rng.permutation(len(members)), -bulk)):
        kinds, counts = contents[index]
        held = placed[np.ix_(sides, kinds)]
        urgent = ((held == 0) & ((held == 0).sum(0) >= left[kinds])).any(1)
        filled = (held + counts / 2) / targets[:, kinds] @ (counts / totals[kinds])
        side = sides[urgent.argmax() if urgent.any() else filled.argmin()]
        splits[members[index]] = side
        placed[side, kinds] += counts
        left[kinds] -= 1
    return placed
