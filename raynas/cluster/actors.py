"""The three kinds of actor: thin shells over the engine and the discriminator."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import ray
import torch
from ray import cloudpickle

from raynas.data.dataset import Images
from raynas.discriminator.discriminator import Discriminator, DiscriminatorSettings
from raynas.discriminator.labels import Labelling
from raynas.engine.calibration import path_statistics
from raynas.engine.device import Arrays, Precision, as_input, dedicate_process, to_arrays
from raynas.engine.exchange import Meeting, host_meeting, join_group
from raynas.engine.metrics import Score
from raynas.engine.scorer import Scorer, ScoringSettings
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.space.space import Path, Space
from raynas.supernet.supernet import Supernet


@dataclass(frozen=True)
class ScoringJob:
    """All that an actor needs to score paths, but for the weights."""

    supernet: bytes  # from `serialise`
    calibration: Images
    validation: Images
    settings: ScoringSettings
    device: str
    threads: int


@dataclass(frozen=True)
class Snapshot:
    """The weights after `step`. They are fetched only by an actor that does not have them yet."""

    step: int
    weights: "ray.ObjectRef[Arrays]"


class EvaluationActor:
    def __init__(self, job: ScoringJob) -> None:
        dedicate_process(job.threads)
        self._job, self._device = job, torch.device(job.device)
        self._supernet: Supernet = cloudpickle.loads(job.supernet)
        self._scorer = Scorer(
            self._supernet, job.calibration, job.validation, job.settings, self._device
        )
        self._step: int | None = None

    def ready(self) -> None:
        pass

    def score(self, snapshot: Snapshot, paths: Sequence[Path]) -> list[Score]:
        if snapshot.step != self._step:
            self._scorer.load(ray.get(snapshot.weights))
            self._step = snapshot.step
        return self._scorer.score(paths)


class SupernetActor(EvaluationActor):
    def __init__(
        self, job: ScoringJob, images: Images, settings: TrainingSettings, seed: int
    ) -> None:
        super().__init__(job)
        self._trainer = Trainer(self._supernet, images, settings, seed, self._device)

    def precisions(self) -> tuple[Precision, Precision]:
        return self._trainer.precision, self._scorer.precision

    def host_group(self) -> Meeting:
        meeting, self._kept_open = host_meeting(ray.util.get_node_ip_address())
        return meeting

    def join_group(self, meeting: Meeting, rank: int, ranks: int) -> None:
        self._trainer.group = join_group(meeting, rank, ranks, self._device)

    def load(self, step: int, state: Arrays) -> None:
        self._trainer.load(step, state)

    def train(self, paths: Sequence[Path]) -> float:
        return self._trainer.train(paths)

    def state(self) -> tuple[int, Arrays]:
        return self._trainer.step, self._trainer.state()

    def statistics(self, path: Path) -> Arrays:
        """The batch-norm statistics of the path's stand-alone network, in fp32."""
        images = as_input(torch.tensor(self._job.calibration.pixels, device=self._device))
        return to_arrays(path_statistics(self._supernet.extract(path), images))

    def test(self, path: Path, images: Images) -> Score:
        """The score of that network on other images."""
        settings = self._job.settings.model_copy(update={"precision": "fp32"})
        scorer = Scorer(self._supernet, self._job.calibration, images, settings, self._device)
        return scorer.score([path])[0]


class DiscriminatorActor:
    """Collects every evaluation and fits the discriminators. The run's record can rebuild it."""

    def __init__(self, space: Space, settings: DiscriminatorSettings, seed: int) -> None:
        torch.set_num_threads(1)
        self._space, self._settings, self._seed = space, settings, seed
        self._scores: dict[int, dict[Path, Score]] = defaultdict(dict)

    def collect(self, step: int, scores: dict[Path, Score]) -> None:
        self._scores[step] |= scores

    def fit(self, step: int, labelling: Labelling) -> None:
        """On the paths that were scored with the weights after `step`."""
        self._discriminator = Discriminator.fitted(
            self._space, self._scores[step], labelling, self._settings, self._seed, step
        )

    def scores(self, paths: Sequence[Path]) -> np.ndarray:
        return self._discriminator.scores(paths)
