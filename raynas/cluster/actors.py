"""The three kinds of actor: thin shells over the engine and the discriminator."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ray
import torch
from numpy.typing import ArrayLike
from ray import cloudpickle

from raynas.darts.trainer import DartsSettings, DartsTrainer
from raynas.data.images import Images
from raynas.discriminator.shrinker import Rule, Shrinker
from raynas.engine.alone import Trial, calibrate, predict, time_alone, train_alone
from raynas.engine.device import Arrays, dedicate_process, to_arrays, to_tensors
from raynas.engine.exchange import Meeting, host_meeting, join_group
from raynas.engine.faults import HANG_SECONDS, blaming, watching_for_hangs
from raynas.engine.memory import images_that_fit
from raynas.engine.metrics import METRICS, Score, across_sessions
from raynas.engine.objectives import own_values
from raynas.engine.racing import Race
from raynas.engine.scorer import Scorer, ScoringSettings
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.space.space import Space, SpacePath
from raynas.supernet.supernet import Supernet

Relaxed = tuple[bytes, DartsSettings]  # a serialised `Relaxation`, and how it is trained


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
    hang_seconds: float = HANG_SECONDS


@dataclass(frozen=True)
class Snapshot:
    """The weights after `step`. They are fetched only by an actor that does not have them yet."""

    step: int
    weights: "ray.ObjectRef[Arrays]"
    race: Race | None = None  # if the scores only serve as labels
    final: bool = False  # whether they serve the search, which has the user's objectives too


@dataclass(frozen=True)
class Trials:
    """In place of a snapshot: train each path stand-alone, and stop it if it is below `bar`."""

    snapshot: Snapshot | None
    training: "ray.ObjectRef[Images]"
    validation: "ray.ObjectRef[Images]"
    settings: TrainingSettings
    bar: float
    seed: int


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

    def score(self, snapshot: Snapshot | Trials, paths: Sequence[SpacePath]) -> list[Any]:
        with watching_for_hangs(self._job.hang_seconds):
            if isinstance(snapshot, Trials):
                return [self._try(snapshot, path) for path in paths]
            return self._score(snapshot, paths)

    def _score(self, snapshot: Snapshot, paths: Sequence[SpacePath]) -> list[Score]:
        if snapshot.step != self._step:
            self._scorer.load(ray.get(snapshot.weights))
            self._step = snapshot.step
        return self._scorer.score(
            paths, snapshot.race, self._objectives if snapshot.final else None
        )

    def _try(self, trials: Trials, path: SpacePath) -> tuple[Trial, float | None]:
        """Also gives the path's accuracy on the supernet."""
        job, name = self._job, f"the path {self._supernet.space.architecture(path)}"
        network = cloudpickle.loads(job.supernet).extract(path)  # with the initial weights
        images = ray.get(trials.training), job.calibration, ray.get(trials.validation)
        with blaming(network, lambda: name):
            trial, logits = train_alone(
                network,
                images,
                trials.settings,
                trials.bar,
                trials.seed,
                job.settings,
                self._device,
            )
        if not trial.stopped:
            own = self._own_values(path, network, logits, images[2])
            trial = replace(trial, score=trial.score._replace(own=own))
        return trial, self._score(trials.snapshot, [path])[0].accuracy if trials.snapshot else None

    def _own_values(
        self, path: SpacePath, network: torch.nn.Module, logits: torch.Tensor, images: Images
    ) -> tuple[float, ...]:
        return own_values(
            self._objectives,
            lambda: copy.deepcopy(network).eval(),
            architecture=self._supernet.space.architecture(path),
            logits=logits,
            labels=torch.tensor(images.labels),
            **self._supernet.space.cost(path),
        )


class SupernetActor(EvaluationActor):
    def __init__(
        self,
        job: ScoringJob,
        images: Images,
        settings: TrainingSettings,
        seed: int,
        relaxed: Relaxed | None = None,
    ) -> None:
        super().__init__(job)
        self._trainer: Trainer
        if relaxed:
            network, darts = cloudpickle.loads(relaxed[0]), relaxed[1]
            self._trainer = DartsTrainer(network, images, settings, darts, seed, self._device)
            self._supernet.to(self._device)
        else:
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
        return self._trainer.notes() + self._scorer.accelerator.notes

    def host_group(self) -> Meeting:
        meeting, self._kept_open = host_meeting(ray.util.get_node_ip_address())
        return meeting

    def join_group(self, meeting: Meeting, rank: int, ranks: int) -> None:
        self._trainer.group = join_group(meeting, rank, ranks, self._device)

    def load(self, step: int, state: Arrays) -> None:
        self._trainer.load(step, state)

    def train(self, paths: Sequence[SpacePath | None], together: int) -> tuple[float, list[str]]:
        with watching_for_hangs(self._job.hang_seconds):
            return self._trainer.train(paths, together), self.notes()

    def step_seconds(self, seconds: float) -> float:
        return self._trainer.step_seconds(seconds)

    def alone_seconds(
        self,
        path: SpacePath,
        training: Images,
        validation: Images,
        settings: TrainingSettings,
        seconds: float,
    ) -> tuple[float, float]:
        network, job = self._supernet.extract(path), self._job
        images = training, job.calibration, validation
        return time_alone(network, images, settings, job.settings, seconds, self._device)

    def state(self) -> tuple[int, Arrays]:
        return self._trainer.step, self._trainer.state()

    def rescore(self, path: SpacePath, images: Images) -> tuple[Score, Arrays]:
        """Return the score and batch-norm statistics of the path's stand-alone network, in fp32."""
        network, scoring = self._supernet.extract(path), self._job.settings
        statistics = to_arrays(calibrate(network, self._job.calibration, self._device))
        outputs = predict(network, images, self._block, self._device, scoring.matches)
        score = METRICS[scoring.metric](outputs, torch.tensor(images.labels))
        return score._replace(own=self._own_values(path, network, outputs, images)), statistics

    def test(
        self, path: SpacePath, weights: Arrays | None, images: Images, templates: Images
    ) -> Score:
        """The score on other images of that network, or of one with its own weights."""
        network = self._supernet.extract(path)
        if weights:
            network.load_state_dict(to_tensors(weights))
        else:
            calibrate(network, self._job.calibration, self._device)
        scoring = self._job.settings
        outputs = predict(network, images, self._block, self._device, scoring.matches)
        if not scoring.matches:
            return METRICS[scoring.metric](outputs, torch.tensor(images.labels))
        enrolled = predict(network, templates, self._block, self._device, embeddings=True)
        return across_sessions(
            scoring.metric, (outputs, images.labels), (enrolled, templates.labels)
        )


class DiscriminatorActor:
    """Collects every evaluation and fits the discriminators. The run's record can rebuild it."""

    def __init__(self, space: Space, rule: Rule) -> None:
        torch.set_num_threads(1)
        self._shrinker = Shrinker(space, rule)
        self._scores: dict[int, dict[SpacePath, Score]] = defaultdict(dict)

    def collect(self, step: int, scores: dict[SpacePath, Score]) -> None:
        self._scores[step] |= scores

    def shrink(self, step: int) -> dict[str, float]:
        """By the paths that were scored with the weights after `step`."""
        return self._shrinker.shrink(step, self._scores[step])

    def scores(self, paths: ArrayLike) -> np.ndarray:
        return self._shrinker.scores(paths)

    def votes(self, paths: ArrayLike) -> np.ndarray:
        return self._shrinker.votes(paths)
