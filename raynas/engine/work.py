"""The kinds of work that a device does on paths, and what it holds to do them."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import torch
from torch import nn

from raynas.data.protocols import Split
from raynas.data.splits import TRAIN, VALIDATION
from raynas.engine.device import Arrays, to_tensors
from raynas.engine.distillation import Teacher
from raynas.engine.faults import blaming
from raynas.engine.objectives import Objective, objective_values
from raynas.engine.racing import Race
from raynas.engine.scorer import Scorer, ScoringSettings, default_block
from raynas.engine.standalone import Evaluation, Judge, Trial, scoring_seconds, train_alone
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.scores import Score
from raynas.seeds import stream
from raynas.space.space import SpacePath
from raynas.supernet.supernet import Supernet
from raynas.tasks.task import Task

T_co = TypeVar("T_co", covariant=True)
_LEAST_PART = 32  # examples, whose own statistics normalise them in calibration


@dataclass(frozen=True)
class Problem:
    """What is being searched. `supernet` has its initial weights, and is never trained.

    Attributes:
        final_calibration: For finished networks, if it has more examples than `calibration`.
    """

    supernet: Supernet
    task: Task
    objectives: Mapping[str, Objective]
    calibration: Split
    validation_subset: Split
    teacher: nn.Module | None = None
    final_calibration: Split | None = None

    def with_weights(self, weights: Arrays) -> Supernet:
        """Return a copy of the supernet that has these weights."""
        supernet = copy.deepcopy(self.supernet)
        supernet.load_state_dict(to_tensors(weights))
        return supernet

    def taught_by(self, original: Arrays | None) -> "Problem":
        """Return it with the widest path as its teacher, unless the user has given another."""
        if original is None or self.teacher is not None:
            return self
        widest = self.supernet.space.widest
        return replace(self, teacher=self.supernet.extract(widest, self.with_weights(original)))


class Weights(NamedTuple):
    """The supernet's weights after `step`, which are fetched only where they are not yet loaded."""

    step: int
    fetch: Callable[[], Arrays]


class Bench:
    """One device's scorer and judge. `fetch_split` gets a whole split, when work first needs it."""

    def __init__(
        self,
        problem: Problem,
        settings: ScoringSettings,
        device: torch.device,
        fetch_split: Callable[[int], Split],
    ) -> None:
        example, resized = problem.supernet.example, bool(problem.supernet.resize)
        block = settings.block or default_block(example, device.type, resized)
        self.problem, self.device, self.split = problem, device, fetch_split
        calibration = problem.final_calibration or problem.calibration
        parts = max(len(calibration) // max(len(problem.calibration), _LEAST_PART), 1)
        self.judge = Judge(problem.task.to(device), calibration, block, device, parts)
        self._settings, self._step = settings, -1

    @cached_property
    def scorer(self) -> Scorer:
        problem = self.problem
        sets = problem.calibration, problem.validation_subset
        # An embedding's width is searched too, so the teacher's cannot be compared with it.
        is_guided = problem.supernet.pretrained and problem.task.outputs != "embeddings"
        teacher = self.teacher if is_guided else None
        return Scorer(problem.supernet, *sets, self._settings, self.device, problem.task, teacher)

    @cached_property
    def teacher(self) -> Teacher | None:
        network, example = self.problem.teacher, self.problem.supernet.example
        if network is None:
            return None
        return Teacher(network, example, self._settings.precision, self.device)

    def scorer_with(self, weights: Weights) -> Scorer:
        if weights.step != self._step:
            self.scorer.load(weights.fetch())
            self._step = weights.step
        return self.scorer

    def trainer_of(
        self,
        path: SpacePath,
        settings: TrainingSettings,
        seed: int,
        network: nn.Module | None = None,
        examples: Split | None = None,
    ) -> Trainer:
        """Return a trainer of the path's network: by default a new one, on the training split."""
        problem, examples = self.problem, examples or self.split(TRAIN)
        network = problem.supernet.extract(path) if network is None else network
        trainer = Trainer(network, examples, settings, seed, self.device, problem.task)
        trainer.teacher = self.teacher
        trainer.name = f"the path {problem.supernet.space.architecture(path)}"
        return trainer

    def with_objectives(self, path: SpacePath, network: nn.Module, evaluation: Evaluation) -> Score:
        """Return the evaluation's score with the values of the user's objectives, if any."""
        if not evaluation.predictions:
            return evaluation.score
        space, (outputs, targets) = self.problem.supernet.space, evaluation.predictions
        values = objective_values(
            self.problem.objectives,
            lambda: copy.deepcopy(network).eval(),
            architecture=space.architecture(path),
            outputs=outputs,
            targets=targets,
            **space.cost(path),
        )
        return evaluation.score._replace(objectives=values)

    def blaming(self, path: SpacePath) -> Any:
        supernet = self.problem.supernet
        return blaming(supernet, lambda: f"the path {supernet.space.architecture(path)}")


class Work(Protocol[T_co]):
    """Work gives the same result on any device of one kind, so it can be dealt again.

    Attributes:
        is_long: Whether one path takes so long that paths are dealt singly, and never twice.
    """

    is_long: ClassVar[bool]

    def run(self, bench: Bench, paths: Sequence[SpacePath]) -> Sequence[T_co]:
        """Return a result for each path."""


@dataclass(frozen=True)
class ScorePaths:
    """Scores paths on the validation subset. In a `race`, only until their label is clear."""

    weights: Weights
    race: Race | None = None
    with_objectives: bool = False
    is_long: ClassVar[bool] = False

    def run(self, bench: Bench, paths: Sequence[SpacePath]) -> list[Score]:
        objectives = bench.problem.objectives if self.with_objectives else None
        return bench.scorer_with(self.weights).score(paths, self.race, objectives)


@dataclass(frozen=True)
class TrainAlone:
    """Trains each path alone from its initial weights, and stops it if it is below `bar`.

    A result is the trial, and the path's merit with the supernet's `weights` if there are any.
    """

    settings: TrainingSettings
    seed: int
    bar: float
    weights: Weights | None = None
    is_long: ClassVar[bool] = True

    def run(self, bench: Bench, paths: Sequence[SpacePath]) -> list[tuple[Trial, float | None]]:
        return [self._train(bench, path) for path in paths]

    def _train(self, bench: Bench, path: SpacePath) -> tuple[Trial, float | None]:
        trainer = bench.trainer_of(path, self.settings, self.seed)
        keep = bool(bench.problem.objectives)
        with bench.blaming(path):
            trial, evaluation = train_alone(
                trainer, bench.judge, bench.split(VALIDATION), self.bar, keep
            )
        if not trial.stopped:
            trial = replace(trial, score=bench.with_objectives(path, trainer.network, evaluation))
        inherited = bench.scorer_with(self.weights).score([path])[0].merit if self.weights else None
        return trial, inherited


@dataclass(frozen=True)
class Validate:
    """Scores inherited networks on the whole validation split, and gives their statistics."""

    weights: Weights
    is_long: ClassVar[bool] = True

    def run(self, bench: Bench, paths: Sequence[SpacePath]) -> list[tuple[Score, Arrays]]:
        results = []
        for path in paths:
            network = bench.scorer_with(self.weights).extract(path)
            keep = bool(bench.problem.objectives)
            with bench.blaming(path):
                statistics = bench.judge.calibrate(network)
                evaluation = bench.judge.evaluate(network, bench.split(VALIDATION), keep)
            results.append((bench.with_objectives(path, network, evaluation), statistics))
        return results


@dataclass(frozen=True)
class Conclude:
    """Gives a finished network's score, and that of guessing, in validation and on `test`."""

    state: Arrays
    test: Split | None
    is_long: ClassVar[bool] = True

    def run(self, bench: Bench, paths: Sequence[SpacePath]) -> list[dict[str, tuple[Score, Score]]]:
        [path], judge = paths, bench.judge
        network = bench.problem.supernet.extract(path)
        network.load_state_dict(to_tensors(self.state))
        validation = judge.evaluate(network, bench.split(VALIDATION))
        results = {"validation": (validation.score, validation.guessing)}
        if self.test:
            test = self.test[stream(0, "evaluation").permutation(len(self.test))]
            results["test"] = judge.task.test(judge.predictor(network), test, bench.split)
        return [results]


@dataclass(frozen=True)
class TimeAlone:
    """Gives the seconds of a stand-alone training step, and of one scoring of that network."""

    settings: TrainingSettings
    seconds: float
    is_long: ClassVar[bool] = True

    def run(self, bench: Bench, paths: Sequence[SpacePath]) -> list[tuple[float, float]]:
        results = []
        for path in paths:
            began = time.monotonic()
            trainer = bench.trainer_of(path, self.settings, 0)
            setting_up = time.monotonic() - began
            step = trainer.step_seconds(self.seconds)
            scoring = scoring_seconds(trainer.network, bench.judge, bench.split(VALIDATION))
            results.append((step, setting_up / 2 + scoring))
        return results


@dataclass(frozen=True)
class TimeTeacher:
    """Gives the seconds of the teacher's one pass over the training split, without making it."""

    settings: TrainingSettings
    is_long: ClassVar[bool] = True

    def run(self, bench: Bench, paths: Sequence[SpacePath]) -> list[float]:
        train, settings = bench.split(TRAIN), self.settings
        assert bench.teacher
        first = train.batches(settings.batch, settings, 0, bench.device).get(0)
        return [bench.teacher.rehearse(train, first)]
