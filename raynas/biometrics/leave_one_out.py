"""Matching within one session, for a search: each image against all the others."""

import numpy as np

from raynas.biometrics.measures import cosine
from raynas.biometrics.roc import Roc


def leave_one_out(
    embeddings: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """For each image that has a mate: whether that is its nearest, and its share in the equal error
    rate. Then that rate.
    """
    scores = cosine(embeddings, embeddings)(np.arange(len(labels)), slice(None))
    impostor = labels[:, None] != labels
    genuine = ~impostor & ~np.eye(len(labels), dtype=bool)
    scores, genuine, impostor = (x[genuine.any(1)] for x in (scores, genuine, impostor))
    nearest = [scores.max(1, where=kind, initial=-np.inf) for kind in (genuine, impostor)]
    rate = Roc.of(scores[genuine], scores[impostor]).equal_error_rate()
    passed = scores >= np.quantile(scores[genuine], rate)
    errors = ((~passed).mean(1, where=genuine) + passed.mean(1, where=impostor)) / 2
    return nearest[0] > nearest[1], errors, rate
