"""Matching within one session, for a search: each image against all the others."""

import numpy as np

from raynas.biometrics.measures import cosine
from raynas.biometrics.roc import Roc


def leave_one_out(
    embeddings: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the rank-1 hits, the shares in the equal error rate, and that rate.

    The first two have an entry for each image that has a mate. A hit is an image whose nearest
    other image is a mate.
    """
    scores = cosine(embeddings, embeddings)(np.arange(len(labels)), slice(None))
    impostor = labels[:, None] != labels
    genuine = ~impostor & ~np.eye(len(labels), dtype=bool)
    has_mate = genuine.any(1)
    scores, genuine, impostor = scores[has_mate], genuine[has_mate], impostor[has_mate]
    best_genuine = scores.max(1, where=genuine, initial=-np.inf)
    best_impostor = scores.max(1, where=impostor, initial=-np.inf)
    rate = Roc.of(scores[genuine], scores[impostor]).equal_error_rate()
    passed = scores >= np.quantile(scores[genuine], rate)
    errors = ((~passed).mean(1, where=genuine) + passed.mean(1, where=impostor)) / 2
    return best_genuine > best_impostor, errors, rate
