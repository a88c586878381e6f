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
from raynas.engine.checks import gives
from raynas.engine.device import Arrays, to_tensors
from raynas.engine.scorer import Scorer
from raynas.engine.trainer import weights_of
from raynas.errors import RaynasError
from raynas.networks.blocks import without_classifier
from raynas.pipeline.front import read_front
from raynas.pipeline.inputs import (
    Passed,
    changed_space,
    price,
    rebuild_supernet,
    reload_dataset,
    stored_latency,
    unchanged_supernet,
)
from raynas.pipeline.record import read_confirmations, read_evaluations
from raynas.pipeline.settings import Settings, parse_settings
from raynas.space.genotypes import Genotype
from raynas.space.space import Architecture
from raynas.store.run import Run
from raynas.supernet.supernet import Supernet

RETRAINED = "retrained"  # the subfolder of a run that holds its retrainings


def statistics_prefix(architecture: Architecture) -> str:
    """What the names of one network's arrays start with, in the run's statistics file."""
    return hashlib.sha256(json.dumps(architecture, sort_keys=True).encode()).hexdigest()[:16] + "/"


def assemble(
    supernet: Supernet,
    settings: Settings,
    architecture: Architecture,
    weights: Arrays | None,
    statistics: Arrays,
) -> nn.Module:
    """Return a network with its own `weights`, or else the supernet's and its `statistics`."""
    network = supernet.extract(supernet.space.path(architecture))
    if settings.scoring.matches:
        without_classifier(network, supernet.output_shape[0])
    prefix = statistics_prefix(architecture)
    own = {n.removeprefix(prefix): x for n, x in statistics.items() if n.startswith(prefix)}
    network.load_state_dict(network.state_dict() | to_tensors(weights or own))
    return network.eval()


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
        result, run = self._result, self._result.run
        assert run.manifest.statistics
        weights = run.arrays(self._file) if self._file else None
        statistics = run.arrays(run.manifest.statistics)
        network = assemble(result.supernet, result.settings, self.architecture, weights, statistics)
        if name := run.manifest.network_outputs:
            stored = run.arrays(name)[statistics_prefix(self.architecture) + self.weights]
            if not gives(network, result.shape, stored):
                raise changed_space(run)
        return network

    @property
    def source(self) -> "Result":
        """The run that trained it: a search, or one of its retrainings."""
        return self._result


class Result:
    """
    Attributes:
        front: The Pareto front, the most accurate network first.
        evaluations: Every path that the supernet scored, the discriminators' included.
        confirmations: Every stand-alone training.
        decoded: Of a differentiable search, the most probable architectures and how probable.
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
        self.decoded = manifest.decoded
        self.evaluations = read_evaluations(run)
        self.front = list(map(self._network, read_front(run, self.settings).to_pylist()))
        self.confirmations = read_confirmations(run)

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

    @cached_property
    def best(self) -> Network:
        """The first of the front, or a retraining within the run's limits that scores higher."""
        rivals = (other.front[0] for other in self.retrainings[0] if self._competes(other))
        return max([self.front[0], *rivals], key=lambda network: network.accuracy)

    @property
    def winner(self) -> Network:
        """Another name for `best`."""
        return self.best

    @property
    def test_accuracy(self) -> float | None:
        """The score of `best` on the test split, or None if there is none."""
        return self.best.source.run.manifest.test_accuracy

    @cached_property
    def retrainings(self) -> tuple[list["Result"], list[str]]:
        """The finished retrainings in the run's folder, and why any others cannot be read."""
        finished, faults = [], []
        for name in self.run.folder.list(RETRAINED):
            try:
                if self.run.folder.list(f"{RETRAINED}/{name}/manifests"):
                    run = Run.open(self.run.folder.inside(f"{RETRAINED}/{name}"))
                    if damage := run.manifest.statistics and run.damage():
                        raise damage
                    if run.manifest.statistics:
                        finished.append(Result(run, self.passed))
            except RaynasError as error:
                faults.append(f"The retraining {name} is left out: {error}")
        return finished, faults

    def name_of(self, network: Network) -> str:
        """Return what the commands call a network of this run, such as `network 0`."""
        if network.source.run is not self.run:
            return f"retraining {network.source.run.folder.name}"
        return f"network {self.front.index(network)}"

    def _competes(self, other: "Result") -> bool:
        """Return whether a retraining has the run's metric, and is known to meet its limits."""
        network, limits = other.front[0], self.settings.limits
        if limits.latency:
            timed = [n.architecture for n in self.front]
            timed += [json.loads(row["architecture"]) for row in self.eligible()]
            alike = (other.shape, other.settings.scale) == (self.shape, self.settings.scale)
            if not alike or network.architecture not in timed:
                return False
        return (
            other.settings.scoring.metric == self.settings.scoring.metric
            and network.macs <= (limits.macs or math.inf)
            and network.params <= (limits.params or math.inf)
        )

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
        unchanged_supernet(self.run, self.settings, self.passed)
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
