"""ARR, CMC, EER and TAR of probes against enrolled templates, a block of scores at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from raynas.biometrics.roc import Roc, accepted, corners
from raynas.errors import RaynasError
from raynas.seeds import stream

Rows = np.ndarray | slice
# From rows of the probes and of the templates: their float32 scores, higher for a closer match.
Similarity = Callable[[np.ndarray, Rows], np.ndarray]

_BLOCK = 2**22  # scores at a time
_RESAMPLES = 1000  # of the bootstrap
_COARSE = 128  # the resolution of a resampled ROC curve, as `_spread` counts it
_DRAWN = 200  # the resolution of the curve that is kept for drawing
_GROUP = 256  # probes or templates at a time, of a few identities


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float  # of the 95% interval, by bootstrap over the probes' identities
    high: float


@dataclass(frozen=True)
class Measures:
    arr: Estimate  # the rank-1 identification rate
    eer: Estimate  # over all pairs of a probe and a template
    eer_best_match: Estimate  # over each probe's best match with each enrolled identity
    tar: Estimate  # over all pairs, at the given FAR
    cmc: np.ndarray  # the identification rate by rank
    roc: Roc  # over all pairs, thinned for drawing


def cosine(probes: ArrayLike, templates: ArrayLike) -> Similarity:
    """Return the cosine similarity of embeddings, centred on the templates' mean.

    It is computed in float64, so that equal pairs tie in float32.
    """
    own, enrolled = np.asarray(probes), np.asarray(templates)
    if not (np.isfinite(own.sum()) and np.isfinite(enrolled.sum())):
        raise RaynasError("the embeddings are not finite; lower training.learning_rate")
    centre = enrolled.mean(0, dtype=np.float64)

    def unit(x: np.ndarray) -> np.ndarray:
        x = x - centre
        x /= np.sqrt(np.einsum("ij,ij->i", x, x))[:, None].clip(1e-30)
        return x

    def similarity(rows: np.ndarray, columns: Rows) -> np.ndarray:
        left, right = unit(own[rows]), enrolled[columns]
        scores = np.empty((len(left), len(right)), np.float32)
        for start in range(0, len(right), 1024):
            scores[:, start : start + 1024] = left @ unit(right[start : start + 1024]).T
        return scores

    return similarity


def measure(
    similarity: Similarity,
    probe_labels: ArrayLike,
    template_labels: ArrayLike,
    far: float = 1e-3,
    seed: int = 0,
) -> Measures:
    """Return the identification and verification measures, with their 95% intervals.

    A tie for the first rank counts as a miss. Memory does not grow with the number of pairs.
    """
    identities, enrolled = np.unique(template_labels, return_inverse=True)
    unknown = np.setdiff1d(probe_labels, identities)
    if len(unknown) or len(identities) < 2:
        problem = f"the identity {unknown[0]} has none" if len(unknown) else "there is one identity"
        raise RaynasError(f"each of two or more identities needs a template, but {problem}")
    labels = np.searchsorted(identities, probe_labels)
    count = len(identities)
    genuine = list(_genuine(similarity, labels, enrolled))
    pairs = _Tally([(label, scores.ravel()) for label, scores in genuine], count)
    best = _Tally([(label, scores.max(1)) for label, scores in genuine], count)

    order = np.argsort(enrolled, kind="stable")
    ranks = np.empty(len(labels), int)
    starts = np.searchsorted(enrolled[order], np.arange(count))
    for rows in np.array_split(np.arange(len(labels)), len(labels) * len(order) // _BLOCK + 1):
        scores = similarity(rows, slice(None))
        own = labels[rows, None]
        nearest = np.maximum.reduceat(scores.take(order, 1), starts, 1)
        ranks[rows] = (nearest >= np.take_along_axis(nearest, own, 1)).sum(1)
        pairs.add(scores, own == enrolled, labels[rows])
        best.add(nearest, own == np.arange(count), labels[rows])

    probes = np.bincount(labels, minlength=count)
    present = (probes > 0) / (probes > 0).sum()
    weights = stream(seed, "bootstrap").multinomial((probes > 0).sum(), present, _RESAMPLES)
    rates = weights @ np.bincount(labels, ranks == 1, count) / (weights @ probes)
    rocs = pairs.resampled(weights)
    roc = pairs.roc()
    return Measures(
        arr=_estimate((ranks == 1).mean(), rates),
        eer=_estimate(roc.equal_error_rate(), map(Roc.equal_error_rate, rocs)),
        eer_best_match=_estimate(
            best.roc().equal_error_rate(), map(Roc.equal_error_rate, best.resampled(weights))
        ),
        tar=_estimate(roc.tar_at(far), (other.tar_at(far) for other in rocs)),
        cmc=np.bincount(ranks, minlength=count + 1)[1:].cumsum() / len(ranks),
        roc=Roc(*np.array(roc)[:, _spread(len(roc.far), _DRAWN)]),
    )


class _Tally:
    """Counts of accepted scores: at every ROC corner, and at some corners for each identity."""

    def __init__(self, genuine: list[tuple[int, np.ndarray]], identities: int) -> None:
        scores = np.sort(np.concatenate([part for _, part in genuine]))
        self._thresholds = corners(scores)
        self._tar = accepted(scores, self._thresholds) / len(scores)
        self._false = np.zeros(len(self._thresholds), np.int64)
        some = self._thresholds.reshape(-1, 2)[_spread(len(self._thresholds) // 2, _COARSE)]
        self._coarse = np.append(some, np.finfo(np.float32).min)  # the last accepts all
        self._counts = np.zeros((2, identities, len(self._coarse)))  # impostors, then genuine
        for label, part in genuine:
            self._counts[1, label] += accepted(np.sort(part), self._coarse)

    def add(self, scores: np.ndarray, genuine: np.ndarray, labels: np.ndarray) -> None:
        """Count the impostor scores of a block of probes. This overwrites `scores`."""
        scores[genuine] = -np.inf
        scores.sort(1)
        for row, label in zip(scores, labels, strict=True):
            self._counts[0, label] += accepted(row, self._coarse)
        flat = scores.ravel()
        flat.sort()
        self._false += accepted(flat, self._thresholds)

    def roc(self) -> Roc:
        return Roc.through(self._false / self._counts[0, :, -1].sum(), self._tar)

    def resampled(self, weights: np.ndarray) -> list[Roc]:
        totals = weights @ self._counts
        fars, tars = totals / totals[..., -1:]
        return [Roc.through(far, tar) for far, tar in zip(fars, tars, strict=True)]


def _genuine(
    similarity: Similarity, labels: np.ndarray, enrolled: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each identity with the scores of its probes against its own templates."""
    order = np.argsort(labels, kind="stable")
    for rows in np.array_split(order, len(order) // _GROUP + 1):
        columns = np.flatnonzero(np.isin(enrolled, labels[rows]))
        scores = similarity(rows, columns)
        for label in np.unique(labels[rows]):
            yield label, scores[np.ix_(labels[rows] == label, enrolled[columns] == label)]


def _spread(length: int, count: int) -> np.ndarray:
    """Return `count` evenly spaced indices, and as many that crowd towards the end.

    That end of a curve is where errors are few. Repeated indices are dropped.
    """
    places = np.append(np.linspace(1, length, count), np.geomspace(1, length, count))
    return np.unique(length - places.round().astype(int))


def _estimate(value: float, resampled: Any) -> Estimate:
    low, high = np.quantile(list(resampled), [0.025, 0.975])
    return Estimate(float(value), float(min(low, value)), float(max(high, value)))
