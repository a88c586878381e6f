"""The sets of images that each split takes its share of."""

import numpy as np

from raynas.data.listing import Listing

_QUANTILES = 10
_PER_QUANTILE = 14  # images, of which each held-out split then gets two by default


def strata(listing: Listing) -> np.ndarray:
    """Return a number for each image: its class, its first output's quantile or its rarest tag."""
    labels = listing.labels
    if listing.kind == "numbers":
        count = np.clip(len(labels) // _PER_QUANTILE, 1, _QUANTILES)
        edges = np.quantile(labels[:, 0], np.arange(1, count) / count)
        # A value that fills a quantile, as zero often does, is a stratum of its own.
        found = np.searchsorted(edges, labels[:, 0]) + np.searchsorted(edges, labels[:, 0], "right")
    elif listing.kind == "tags":
        by_rarity = labels.astype(bool)[:, np.argsort(labels.sum(0), kind="stable")]
        found = np.where(by_rarity.any(1), by_rarity.argmax(1), -1)
    else:
        return labels
    return np.unique(found, return_inverse=True)[1]
