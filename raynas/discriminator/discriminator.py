"""Training a path discriminator (PDNAS, Algorithm 2)."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.adam import adam

from raynas.discriminator.models import build_model
from raynas.schema import Section
from raynas.space.space import Space, as_paths


class DiscriminatorSettings(Section):
    ranking_weight: NonNegativeFloat = 1.0
    """Lambda of Eq. 10: the ranking loss beside the cross-entropy."""
    labelled_weight: float = Field(default=0.5, gt=0, le=1)
    """Alpha of Eq. 11: the scored paths beside their self-labelled neighbours."""
    neighbours: NonNegativeInt = 2
    """The neighbours drawn for each scored path; 0 turns self-training off."""
    edit_distance: PositiveInt = 1
    """The most choices in which a neighbour differs."""
    steps: PositiveInt = 60
    """Full-batch Adam steps, once without the neighbours and once with them."""


def discriminator_loss(scores: Tensor, good: Tensor, ranking_weight: float) -> Tensor:
    """Return the loss of Eq. 10. Its r(1 - r)k^2 is the number of good and weak path pairs."""
    entropy = functional.binary_cross_entropy_with_logits(scores, good.float())
    margins = scores[good, None] - scores[~good]
    return entropy - ranking_weight * functional.logsigmoid(margins).sum() / max(margins.numel(), 1)


def self_training_loss(labelled: Tensor, augmented: Tensor, labelled_weight: float) -> Tensor:
    """Return the loss of Eq. 11, from those of the scored paths and of their neighbours."""
    return labelled_weight * labelled + (1 - labelled_weight) * augmented


class Discriminator:
    """Tells good paths from weak ones: a path is good if its score is positive (Eq. 5 and 6)."""

    def __init__(
        self, space: Space, settings: DiscriminatorSettings, rng: np.random.Generator
    ) -> None:
        self._space, self._settings, self._rng = space, settings, rng
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            self.model = build_model(space)

    def scores(self, paths: ArrayLike) -> np.ndarray:
        with torch.no_grad():
            return self.model(torch.from_numpy(self._space.one_hot(paths))).numpy()

    def fit(self, paths: np.ndarray, good: np.ndarray) -> None:
        """Train on the scored paths, then also on their self-labelled neighbours (Algorithm 2)."""
        labelled = self._loss_on(paths, good)
        self._minimise(labelled)
        neighbours, their_labels = self.augment(paths, good)
        if len(neighbours):
            augmented = self._loss_on(neighbours, their_labels)
            weight = self._settings.labelled_weight
            self._minimise(lambda: self_training_loss(labelled(), augmented(), weight))

    def augment(self, paths: np.ndarray, good: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the unscored neighbours that get their source's prediction, and its labels."""
        sources = np.repeat(np.arange(len(paths)), self._settings.neighbours)
        edits = self._rng.integers(1, self._settings.edit_distance + 1, len(sources))
        neighbours = paths[sources]
        for done in range(self._settings.edit_distance):
            neighbours[edits > done] = self._space.mutate(neighbours[edits > done], self._rng)
        scored = set(as_paths(paths))
        new = np.array([path not in scored for path in as_paths(neighbours)], bool)
        agree = (self.scores(neighbours) > 0) == (self.scores(paths) > 0)[sources]
        return neighbours[new & agree], good[sources[new & agree]]

    def _loss_on(self, paths: np.ndarray, good: np.ndarray) -> Callable[[], Tensor]:
        codes = torch.from_numpy(self._space.one_hot(paths))
        labels = torch.tensor(good)
        return lambda: discriminator_loss(self.model(codes), labels, self._settings.ranking_weight)

    def _minimise(self, loss: Callable[[], Tensor]) -> None:
        minimise(self.model, loss, self._settings.steps, rate=0.01, decay=0.003)


def minimise(
    model: nn.Module, loss: Callable[[], Tensor], steps: int, rate: float, decay: float
) -> None:
    """Minimise the loss by Adam on a cosine schedule.

    This calls the function, because the optimiser class would take 2 s to import its compiler.
    """
    weights = list(model.parameters())
    means = [torch.zeros_like(weight) for weight in weights]
    squares = [torch.zeros_like(weight) for weight in weights]
    counts = [torch.zeros(()) for _ in weights]
    for step in range(steps):
        gradients = [g.contiguous() for g in torch.autograd.grad(loss(), weights)]
        with torch.no_grad():
            adam(
                list(weights),
                gradients,
                means,
                squares,
                [],
                counts,
                fused=True,
                lr=rate * (1 + math.cos(math.pi * step / steps)) / 2,
                weight_decay=decay,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )
