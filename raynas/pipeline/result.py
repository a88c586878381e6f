"""A finished run: its front, and the networks on it."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import pyarrow as pa
import torch
from torch import nn

from raynas.data.dataset import Dataset
from raynas.engine.device import to_tensors
from raynas.engine.scorer import Scorer
from raynas.engine.trainer import weights_of
from raynas.errors import RaynasError
from raynas.networks.blocks import without_classifier
from raynas.pipeline.front import read_front
from raynas.pipeline.inputs import Passed, price, rebuild_supernet, reload_dataset, stored_latency
from raynas.pipeline.record import read_confirmations, read_evaluations
from raynas.pipeline.settings import parse_settings
from raynas.searchers.judging import winner_of
from raynas.space.genotypes import Genotype
from raynas.space.space import Architecture
from raynas.store.run import Run
from raynas.supernet.supernet import Supernet


def statistics_prefix(architecture: Architecture) -> str:
    """What the names of one network's arrays start with, in the run's statistics file."""
    return hashlib.sha256(json.dumps(architecture, sort_keys=True).encode()).hexdigest()[:16] + "/"


def require_supernet(run: Run) -> None:
    if not (settings := parse_settings(run.manifest.settings)).is_one_shot:
        raise RaynasError(
            f"{run.folder.location} searched by {settings.method}, which trains no supernet to "
            "score paths with; use a run of pdnas or spos"
        )


@dataclass(frozen=True)
class Network:
    """A network and its scores on the validation images.

    Its `weights` are "inherited" from the supernet, "confirmed" in a short stand-alone training, or
    "retrained".
    """

    architecture: Architecture
    accuracy: float
    standard_error: float
    loss: float
    macs: int
    params: int
    weights: str
    _file: str | None = field(repr=False, compare=False)
    _result: "Result" = field(repr=False, compare=False)
    latency: float | None = None  # in milliseconds, by the table
    measured_latency: float | None = None  # of the whole network, if the table is this machine's
    objectives: dict[str, float] = field(default_factory=dict)  # the user's own

    @property
    def genotype(self) -> str | None:
        """In DARTS's text form, if it has one."""
        return repr(genotype) if (genotype := Genotype.of(self.architecture)) else None

    def module(self) -> nn.Module:
        """An independent network in evaluation mode, for float images in [0, 1].

        It gives logits, or after a search of a biometric database, embeddings.
        """
        supernet, run = self._result.supernet, self._result.run
        network = supernet.extract(supernet.space.path(self.architecture))
        if self._result.settings.scoring.matches:
            without_classifier(network)
        if self._file:
            network.load_state_dict(to_tensors(run.arrays(self._file)))
            return network.eval()
        assert run.manifest.statistics
        prefix = statistics_prefix(self.architecture)
        statistics = {
            name.removeprefix(prefix): array
            for name, array in run.arrays(run.manifest.statistics).items()
            if name.startswith(prefix)
        }
        network.load_state_dict(network.state_dict() | to_tensors(statistics))
        return network.eval()


class Result:
    """
    Attributes:
        front: The Pareto front, the most accurate network first.
        winner: The best in the confirm stage, and so the one to retrain; without that, `best`.
        evaluations: Every path that the supernet scored, the discriminators' included.
        confirmations: Every stand-alone training.
        decoded: Of a differentiable search, the most probable architectures and how probable.
        test_accuracy: Of `best` on the test split, or None if there is none.
        classes: The name of each of the networks' outputs.
        shape: The channels, height and width of their inputs.
    """

    def __init__(self, run: Run, passed: Passed) -> None:
        manifest = run.manifest
        if manifest.statistics is None:
            raise RaynasError(f"{run.folder.location} has not finished; use `raynas resume`")
        self.run, self.passed = run, passed
        self.settings = parse_settings(manifest.settings)
        self.classes, self.shape = manifest.classes, manifest.shape
        self.test_accuracy = manifest.test_accuracy
        self.decoded = manifest.decoded
        self.evaluations = read_evaluations(run)
        self.front = list(map(self._network, read_front(run, self.settings).to_pylist()))
        self.confirmations = read_confirmations(run)
        eligible = self.eligible()
        self.winner = self._network(winner_of(eligible)) if eligible else self.best

    def eligible(self) -> list[dict[str, Any]]:
        """The confirmations that ran to the end, and were not timed over the latency limit."""
        limit, timings = self.settings.limits.latency or math.inf, self.run.manifest.timings
        return [
            row | {"weights": "confirmed", "measured_latency": timings.get(row["architecture"])}
            for row in self.confirmations.to_pylist()
            if not row["stopped"] and timings.get(row["architecture"], 0) <= limit
        ]

    def _network(self, row: Mapping[str, Any]) -> Network:
        return Network(
            **{f.name: row[f.name] for f in fields(Network)[1:] if f.name in row},
            architecture=json.loads(row["architecture"]),
            objectives={name: row[name] for name in self.settings.own_objectives},
            _file=row["file"],
            _result=self,
        )

    def network(self, index: int) -> Network:
        if not 0 <= index < len(self.front):
            raise RaynasError(
                f"there is no network {index}: the front has 0 to {len(self.front) - 1}"
            )
        return self.front[index]

    @property
    def best(self) -> Network:
        return self.front[0]

    @property
    def splits(self) -> pa.Table:
        """Each image's `name` and `split`, in the order of the source."""
        return self.run.table(self.run.manifest.splits)

    @cached_property
    def dataset(self) -> Dataset:
        """Read again from its source; the run holds no images."""
        return reload_dataset(self.run, self.settings, self.passed)

    def scorer(self, device: str = "cpu") -> Scorer:
        """Scores any path of `supernet.space` as the search did."""
        require_supernet(self.run)
        scoring = self.settings.scoring
        images = scoring.images(self.dataset, self.settings.seed)
        return Scorer(self.supernet, *images, scoring, torch.device(device))

    @cached_property
    def supernet(self) -> Supernet:
        """With its trained weights, if the method trains any."""
        supernet = rebuild_supernet(self.run, self.settings, self.passed)
        price(supernet, self.settings, stored_latency(self.run))
        if self.settings.is_one_shot:
            state = self.run.arrays(self.run.manifest.checkpoint)
            supernet.load_state_dict(to_tensors(weights_of(state)))
        return supernet
