"""Stratified, seeded splits that share no image."""

import numpy as np

TRAIN, VALIDATION, TEST, DUPLICATE = range(4)
SPLIT_NAMES = ("train", "validation", "test", "duplicate")


def assign_splits(
    digests: np.ndarray,
    labels: np.ndarray,
    given: np.ndarray,
    fractions: dict[int, float],
    rng: np.random.Generator,
    least: int = 0,
) -> np.ndarray:
    """Each image's split. Those that `given` lacks are taken out of its training images.

    Of identical images only one is used, a held-out one if there is any. Every class keeps at
    least one training image, and otherwise gives `least` or more to each split.
    """
    splits = np.full(len(labels), DUPLICATE)
    order = np.argsort(-given, kind="stable")  # test, validation, training
    kept = order[np.unique(digests[order], return_index=True)[1]]
    splits[kept] = given[kept]

    owed = {split: 0.0 for split in fractions if split not in given}
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero((labels == label) & (splits == TRAIN)))
        spare = members[1:]
        for split in owed:
            owed[split] += fractions[split] * len(members)  # remainders carry to the next class
            count = min(max(round(owed[split]), least), len(spare))
            splits[spare[:count]], spare = split, spare[count:]
            owed[split] = min(owed[split] - count, 0.5)
    return splits
