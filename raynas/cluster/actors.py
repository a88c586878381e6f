"""The three kinds of actor: thin shells over the engine and the discriminator."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
import torch
from ray import cloudpickle

from raynas.data.images import Images
from raynas.discriminator.discriminator import Discriminator, DiscriminatorSettings
from raynas.discriminator.labels import Labelling
from raynas.engine.alone import calibrate, predict
from raynas.engine.device import Arrays, dedicate_process, to_arrays
from raynas.engine.exchange import Meeting, host_meeting, join_group
from raynas.engine.memory import images_that_fit
from raynas.engine.metrics import Score, classification
from raynas.engine.racing import Race
from raynas.engine.scorer import Scorer, ScoringSettings
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.space.space import Path, Space
from raynas.supernet.supernet import Supernet


@dataclass(frozen=True)
class ScoringJob:
    """All that an actor needs to score paths, but for the weights."""

    supernet: bytes  # from `serialise`
    objectives: bytes  # likewise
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
    race: Race | None = None  # if the scores only serve as labels
    final: bool = False  # whether they serve the search, which has the user's objectives too


class EvaluationActor:
    def __init__(self, job: ScoringJob) -> None:
        dedicate_process(job.threads)
        self._job, self._device = job, torch.device(job.device)
        self._supernet: Supernet = cloudpickle.loads(job.supernet)
        self._scorer = Scorer(
            self._supernet, job.calibration, job.validation, job.settings, self._device
        )
        self._objectives = cloudpickle.loads(job.objectives)
        self._step: int | None = None

    def ready(self) -> None:
        pass

    def score(self, snapshot: Snapshot, paths: Sequence[Path]) -> list[Score]:
        if snapshot.step != self._step:
            self._scorer.load(ray.get(snapshot.weights))
            self._step = snapshot.step
        return self._scorer.score(
            paths, snapshot.race, self._objectives if snapshot.final else None
        )


class SupernetActor(EvaluationActor):
    def __init__(
        self, job: ScoringJob, images: Images, settings: TrainingSettings, seed: int
    ) -> None:
        super().__init__(job)
        self._trainer = Trainer(self._supernet, images, settings, seed, self._device)
        fitting = images_that_fit(
            self._supernet, self._supernet.shape, self._device, training=False
        )
        self._block = min(job.settings.block or fitting, fitting)

    def tuned(self) -> dict[str, Any]:
        """The settings as this device and its free memory allow them."""
        return {
            "training.precision": self._trainer.precision,
            "training.micro_batch": self._trainer.micro_batch,
            "scoring.precision": self._scorer.precision,
            "scoring.block": self._block,
        }

    def notes(self) -> list[str]:
        return self._trainer.accelerator.notes + self._scorer.accelerator.notes

    def host_group(self) -> Meeting:
        meeting, self._kept_open = host_meeting(ray.util.get_node_ip_address())
        return meeting

    def join_group(self, meeting: Meeting, rank: int, ranks: int) -> None:
        self._trainer.group = join_group(meeting, rank, ranks, self._device)

    def load(self, step: int, state: Arrays) -> None:
        self._trainer.load(step, state)

    def train(self, paths: Sequence[Path]) -> tuple[float, list[str]]:
        return self._trainer.train(paths), self.notes()

    def state(self) -> tuple[int, Arrays]:
        return self._trainer.step, self._trainer.state()

    def statistics(self, path: Path) -> Arrays:
        """The batch-norm statistics of the path's stand-alone network, in fp32."""
        network = self._supernet.extract(path)
        return to_arrays(calibrate(network, self._job.calibration, self._device))

    def test(self, path: Path, images: Images) -> Score:
        """The score of that network on other images."""
        network = self._supernet.extract(path)
        calibrate(network, self._job.calibration, self._device)
        logits = predict(network, images, self._block, self._device)
        return classification(logits, torch.tensor(images.labels))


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
