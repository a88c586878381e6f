"""A finished run: its front, and the networks on it."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from raynas.data.dataset import Dataset, load_dataset
from raynas.data.splits import SPLIT_NAMES
from raynas.engine.device import to_tensors
from raynas.engine.scorer import Scorer
from raynas.engine.trainer import weights_of
from raynas.errors import RaynasError
from raynas.pipeline.record import front_of, read_evaluations
from raynas.pipeline.settings import Settings, parse_settings
from raynas.pipeline.spaces import SpaceLike, build_supernet
from raynas.space.space import Architecture
from raynas.store.run import Run
from raynas.supernet.supernet import Supernet


def statistics_prefix(architecture: Architecture) -> str:
    """What the names of one network's arrays start with, in the run's statistics file."""
    return hashlib.sha256(json.dumps(architecture, sort_keys=True).encode()).hexdigest()[:16] + "/"


def rebuild_supernet(run: Run, settings: Settings, space: SpaceLike | None) -> Supernet:
    """The run's supernet, without its weights."""
    manifest, space = run.manifest, settings.space if space is None else space
    if space is None:
        raise RaynasError(
            f"the space of {run.folder.location} has no import path; pass it again, as space=... "
            "in Python or --space file.py:function"
        )
    supernet = build_supernet(
        space, settings.scale, manifest.shape, len(manifest.classes), settings.seed
    )
    if supernet.fingerprint() != manifest.space_fingerprint:
        raise RaynasError(
            f"the space is not the one that {run.folder.location} was started with: its choices, "
            "weights or costs differ"
        )
    return supernet


def reload_dataset(run: Run, settings: Settings) -> Dataset:
    dataset = load_dataset(settings.data, settings.seed)
    # The stored splits stand, whatever a later NumPy draws from the seed.
    splits = [
        SPLIT_NAMES.index(name) for name in run.table(run.manifest.splits)["split"].to_pylist()
    ]
    if len(splits) == len(dataset.splits):
        dataset = replace(dataset, splits=np.array(splits))
    if dataset.fingerprint() != run.manifest.data_fingerprint:
        raise RaynasError(
            f"the images in {settings.data.source} are not those that {run.folder.location} was "
            "started with"
        )
    return dataset


@dataclass(frozen=True)
class Network:
    """A point of the front. Its scores are from the validation subset, with inherited weights."""

    architecture: Architecture
    accuracy: float
    standard_error: float
    loss: float
    macs: int
    params: int
    _result: "Result" = field(repr=False, compare=False)

    def module(self) -> nn.Module:
        """An independent network in evaluation mode, for float images in [0, 1]."""
        supernet, run = self._result.supernet, self._result.run
        network = supernet.extract(supernet.space.path(self.architecture))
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
        evaluations: Every scored path, the discriminators' included.
        test_accuracy: Of `best` on the test split, or None if there is none.
        classes: The name of each of the networks' outputs.
        shape: The channels, height and width of their inputs.
    """

    def __init__(self, run: Run, space: SpaceLike | None = None) -> None:
        manifest = run.manifest
        if manifest.statistics is None:
            raise RaynasError(f"{run.folder.location} has not finished; use `raynas resume`")
        self.run, self._space = run, space
        self.settings = parse_settings(manifest.settings)
        self.classes, self.shape = manifest.classes, manifest.shape
        self.test_accuracy = manifest.test_accuracy
        self.evaluations = read_evaluations(run)
        self.front = [
            Network(json.loads(row.pop("architecture")), **row, _result=self)
            for row in front_of(
                self.evaluations, manifest.step, self.settings.objectives
            ).to_pylist()
        ]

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
        return reload_dataset(self.run, self.settings)

    def scorer(self, device: str = "cpu") -> Scorer:
        """Scores any path of `supernet.space` as the search did."""
        scoring = self.settings.scoring
        images = scoring.images(self.dataset, self.settings.seed)
        return Scorer(self.supernet, *images, scoring, torch.device(device))

    @cached_property
    def supernet(self) -> Supernet:
        """With its trained weights."""
        supernet = rebuild_supernet(self.run, self.settings, self._space)
        supernet.load_state_dict(
            to_tensors(weights_of(self.run.arrays(self.run.manifest.checkpoint)))
        )
        return supernet
