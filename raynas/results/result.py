"""A finished run: its front, and the networks on it."""

import hashlib
import json
import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyarrow as pa
import torch
from torch import nn

from raynas.data.protocols import Data
from raynas.engine.checks import gives
from raynas.engine.device import Arrays, to_tensors
from raynas.engine.scorer import Scorer
from raynas.engine.trainer import weights_of
from raynas.engine.work import Bench
from raynas.errors import RaynasError
from raynas.inputs import loading, stored
from raynas.networks.blocks import without_classifier
from raynas.request.settings import parse_settings
from raynas.results.front import read_front, weights_kind
from raynas.space.genotypes import Genotype
from raynas.space.space import Architecture
from raynas.store.rows import Finalist, Row, Tables
from raynas.store.run import Run
from raynas.supernet.supernet import Supernet

RETRAINED = "retrained"  # the subfolder of a run that holds its retrainings


def statistics_prefix(architecture: Architecture) -> str:
    """Return what the names of one network's arrays start with, in the run's statistics file."""
    return hashlib.sha256(json.dumps(architecture, sort_keys=True).encode()).hexdigest()[:16] + "/"


def assemble(run: Run, supernet: Supernet, row: Row, statistics: Arrays) -> nn.Module:
    """Return a row's network with its own weights, or else the supernet's and its statistics."""
    network = supernet.extract(supernet.space.path(row.architecture))
    if run.manifest.outputs == "embeddings":
        without_classifier(network, len(run.manifest.classes))
    prefix = statistics_prefix(row.architecture)
    own = {n.removeprefix(prefix): x for n, x in statistics.items() if n.startswith(prefix)}
    if isinstance(row, Finalist) and row.file:
        own = run.arrays(row.file)
    network.load_state_dict(network.state_dict() | to_tensors(own))
    return network.eval()


@dataclass(frozen=True)
class Network:
    """A network, with its `score` by the task's metric on the validation split.

    Attributes:
        weights: "inherited" from the supernet, "confirmed" in a short training, "fine-tuned" from
            a trained model, or "retrained".
        latency: In milliseconds, by the table.
        measured_latency: Of the whole network, if the table is this machine's.
        objectives: The values of the user's own.
        source: The run that trained it: a search, or one of its retrainings.
    """

    architecture: Architecture
    score: float
    standard_error: float
    loss: float
    macs: int
    params: int
    weights: str
    latency: float | None
    measured_latency: float | None
    objectives: dict[str, float]
    source: "Result" = field(repr=False, compare=False)
    row: Row = field(repr=False, compare=False)

    @property
    def accuracy(self) -> float:
        """The score, if the metric is a kind of accuracy."""
        self.source.require_accuracy("score")
        return self.score

    @property
    def genotype(self) -> str | None:
        """The architecture in DARTS's text form, if it has one."""
        genotype = Genotype.of(self.architecture)
        return repr(genotype) if genotype else None

    def module(self) -> nn.Module:
        """Return an independent network in evaluation mode.

        It takes images from 0 to 1, or what the user's loaders gave. After a search of a biometric
        database it gives embeddings.
        """
        supernet, run = self.source.supernet, self.source.run
        assert run.manifest.statistics
        network = assemble(run, supernet, self.row, run.arrays(run.manifest.statistics))
        if name := run.manifest.network_outputs:
            outputs = run.arrays(name)[statistics_prefix(self.architecture) + self.weights]
            if not gives(network, supernet.example, outputs):
                raise stored.changed_space(run)
        return network


class Result:
    """A finished run.

    Attributes:
        front: The Pareto front, with the best network first.
        metric: The `name` and the `mode` of what a score is.
        decoded: Of a differentiable search, the most probable architectures and how probable.
        classes: The name of each of the networks' outputs, where they are known.
        shape: The channels, height and width of their inputs, unless the user's loaders gave those.
    """

    def __init__(self, run: Run, passed: loading.Passed) -> None:
        manifest = run.manifest
        if manifest.statistics is None:
            raise RaynasError(f"{run.folder.location} has not finished; use `raynas resume`")
        self.run = run
        self.passed = passed
        self.settings = parse_settings(manifest.settings)
        self.metric, self.decoded = manifest.metric, manifest.decoded
        self.classes, self.shape = manifest.classes, manifest.shape
        self._tables = Tables(self.metric, list(self.settings.user_objectives))
        self.finalists = list({row.key: row for row in self._tables.finalists(run)}.values())
        self.front = list(map(self._network, read_front(run, self.settings)))

    @cached_property
    def best(self) -> Network:
        """The first of the front, or a retraining within the run's limits that scores better."""
        rivals = (other.front[0] for other in self.retrainings[0] if self._competes(other))
        return max([self.front[0], *rivals], key=lambda network: network.row.score.merit)

    @property
    def winner(self) -> Network:
        """Another name for `best`."""
        return self.best

    @property
    def test_score(self) -> float | None:
        """The score of `best` on the test split, or None if there is none."""
        return self.best.source.run.manifest.test_score

    @property
    def test_accuracy(self) -> float | None:
        self.require_accuracy("test_score")
        return self.test_score

    @cached_property
    def evaluations(self) -> pa.Table:
        """Every path that the supernet scored, the discriminators' included."""
        return self._tables.table(self._tables.inherited(self.run, self.run.manifest.evaluations))

    @cached_property
    def confirmations(self) -> pa.Table:
        """Every stand-alone training of the confirm stage."""
        return self._tables.table(self.finalists)

    @property
    def splits(self) -> pa.Table:
        """Each example's `name` and `split`, in the order of the source."""
        return self.run.table(self.run.manifest.splits)

    @cached_property
    def dataset(self) -> Data:
        """The data, read again from its source. The run holds none of it."""
        return stored.reload_data(self.run, self.settings, self.passed)

    @cached_property
    def supernet(self) -> Supernet:
        """The supernet, with its trained weights if the method trains any."""
        supernet = stored.rebuild_supernet(self.run, self.settings, self.passed)
        manifest = self.run.manifest
        loading.price(supernet, self.settings, stored.stored_latency(self.run))
        if manifest.evaluations or manifest.rescored:
            supernet.load_state_dict(to_tensors(weights_of(self.run.arrays(manifest.checkpoint))))
        return supernet

    @cached_property
    def retrainings(self) -> tuple[list["Result"], list[str]]:
        """The finished retrainings in the run's folder, and why any others cannot be read."""
        finished, faults = [], []
        for name in self.run.folder.list(RETRAINED):
            try:
                if self.run.folder.list(f"{RETRAINED}/{name}/manifests"):
                    run = Run.open(self.run.folder.inside(f"{RETRAINED}/{name}"))
                    if run.manifest.statistics and (damage := run.damage()):
                        raise damage
                    if run.manifest.statistics:
                        finished.append(Result(run, self.passed))
            except RaynasError as error:
                faults.append(f"The retraining {name} is left out: {error}")
        return finished, faults

    def network(self, index: int) -> Network:
        if not 0 <= index < len(self.front):
            raise RaynasError(
                f"there is no network {index}: the front has 0 to {len(self.front) - 1}"
            )
        return self.front[index]

    def name_of(self, network: Network) -> str:
        """Return what the commands call a network of this run, such as `network 0`."""
        if network.source.run is not self.run:
            return f"retraining {network.source.run.folder.name}"
        return f"network {self.front.index(network)}"

    def eligible(self) -> list[Finalist]:
        """Return the finalists that ran to the end, and were not timed over the latency limit."""
        limit, timings = self.settings.limits.latency or math.inf, self.run.manifest.timings
        return [x for x in self.finalists if not x.stopped and timings.get(x.key, 0) <= limit]

    def scorer(self, device: str = "cpu") -> Scorer:
        """Return what scores any path of `supernet.space` as the search did."""
        problem, scoring = replace(self.problem(), supernet=self.supernet), self.settings.scoring
        return Bench(
            problem, scoring, torch.device(device), lambda kind: self.dataset.split(kind)
        ).scorer

    def problem(self) -> loading.Problem:
        """Return the task and the examples that the run's supernet scored paths with."""
        self.require_supernet()
        settings = self.settings.changed({"objectives": []})
        table = stored.stored_latency(self.run)
        problem = stored.stored_inputs(self.run, settings, self.passed, table).problem
        return problem.taught_by(self.run.original())

    def require_supernet(self) -> None:
        settings = self.settings
        if settings.architecture or not self.run.manifest.evaluations:
            what = "is a retraining" if settings.architecture else f"searched by {settings.method}"
            raise RaynasError(
                f"{self.run.folder.location} {what}, which trains no supernet to score paths with; "
                "use a run of pdnas or spos"
            )

    def require_accuracy(self, instead: str) -> None:
        if not self.metric.is_accuracy:
            raise AttributeError(
                f"the run's metric is {self.metric.title}, not accuracy; use {instead}"
            )

    def _network(self, row: Row) -> Network:
        score, costs = row.score, row.costs
        return Network(
            row.architecture,
            self.metric.sign * score.merit,
            score.standard_error,
            score.loss,
            costs["macs"],
            costs["params"],
            weights_kind(row, self.settings),
            costs.get("latency"),
            self.run.manifest.timings.get(row.key),
            dict(zip(self.settings.user_objectives, score.objectives, strict=True)),
            self,
            row,
        )

    def _competes(self, other: "Result") -> bool:
        """Return whether a retraining has the run's metric, and is known to meet its limits."""
        network, limits = other.front[0], self.settings.limits
        if limits.latency:
            timed = [n.architecture for n in self.front] + [r.architecture for r in self.eligible()]
            is_alike = (other.shape, other.settings.scale) == (self.shape, self.settings.scale)
            if not is_alike or network.architecture not in timed:
                return False
        costs = (network.macs, limits.macs), (network.params, limits.params)
        fits = all(cost <= limit for cost, limit in costs if limit)
        return fits and other.metric == self.metric
