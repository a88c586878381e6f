"""What a finished run believes about its space, as a hint for a later search."""

import numpy as np

from raynas.discriminator.discriminator import Discriminator
from raynas.pipeline.record import read_scores
from raynas.pipeline.result import Result
from raynas.searchers.features import Features
from raynas.searchers.surrogate import Surrogate, Tuning
from raynas.seeds import stream
from raynas.space.limits import Feasible

_MOST_SCORES = 512


class RunOpinion:
    """The mean of the run's last discriminator and a model of its supernet's final scores."""

    def __init__(self, result: Result) -> None:
        settings, self.space = result.settings, result.supernet.space
        scores = read_scores(result.run, self.space)
        final = scores.pop(result.run.manifest.step)
        ranking = sorted(final, key=lambda path: (-final[path].accuracy, final[path].loss, path))
        self.favourites = ranking[:3]
        paths = ranking[:: len(ranking) // _MOST_SCORES + 1]
        features = Features(self.space)
        errors = np.array([[1 - final[path].accuracy] for path in paths])
        self._scores = Surrogate(
            features, self.space.rows(paths), errors, [Tuning.default(features)]
        )
        self._discriminator = None
        if scores:  # a SPOS run has none
            step = max(scores)
            self._discriminator = Discriminator.fitted(
                self.space,
                scores[step],
                settings.labelling,
                settings.discriminator,
                settings.seed,
                step,
            )
        opinions = self._opinions(Feasible(self.space).sample(512, stream(settings.seed, "hint")))
        self._mean, self._deviation = opinions.mean(0), opinions.std(0) + 1e-9

    def __call__(self, paths: np.ndarray) -> np.ndarray:
        """Columns beyond the run's own choices are ignored."""
        opinions = self._opinions(paths[:, : len(self.space.choices)])
        return ((opinions - self._mean) / self._deviation).mean(1)

    def _opinions(self, paths: np.ndarray) -> np.ndarray:
        opinions = [self._scores.hopes(paths, 0)[0]]
        if self._discriminator:
            opinions.append(self._discriminator.scores(paths))
        return np.column_stack(opinions)
