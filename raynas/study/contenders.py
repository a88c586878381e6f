"""What a `--model` can be: a hand-crafted baseline, a network of the zoo, or a run's best."""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ray import cloudpickle
from torch import Tensor, nn

from raynas import zoo
from raynas.biometrics.codes import competitive_code, ordinal_code, rloc
from raynas.biometrics.filters import SIDE
from raynas.biometrics.histograms import lldp, palmnet
from raynas.biometrics.measures import Similarity
from raynas.cluster.shipping import serialise
from raynas.engine.device import to_arrays
from raynas.errors import RaynasError, suggest
from raynas.inputs.loading import Passed
from raynas.inputs.spaces import build_supernet
from raynas.results.result import Result
from raynas.store.folder import Folder
from raynas.store.run import Run, array_bytes
from raynas.study.databases import Database
from raynas.study.settings import Method, Protocol
from raynas.zoo.catalogue import model_named

BASELINES: dict[str, Callable[[Tensor, Tensor, int], Similarity]] = {
    "compcode": competitive_code,
    "ordinal": ordinal_code,
    "rloc": rloc,
    "lldp": lldp,
    "palmnet": palmnet,
}
_APPROXIMATE = {
    "lldp": "Hellinger's distance stands in for chi-square",
    "palmnet": "it counts only the most frequent codes, and tunes its filters more simply",
}


@dataclass(frozen=True)
class RowPlan:
    """What a worker needs of a contender, for one database."""

    size: tuple[int, int]
    baseline: str | None = None
    build: Callable[..., nn.Module] | None = None  # from the pretrained weights, if there are any
    templates: int | None = None  # of each identity's first session; default: all
    identities: int = 0


class Contender(ABC):
    """A model in a study, which plans its own row for each database.

    Attributes:
        weights: The pretrained ones.
        signature: It differs if the name stands for other weights or another architecture.
    """

    approximate: str | None = None
    weights: dict[str, Any] | None = None
    signature = ""

    def __init__(self, name: str, method: Method) -> None:
        self.name, self._method = name, method

    @abstractmethod
    def plan(self, database: Database, protocols: Sequence[Protocol]) -> RowPlan:
        """Return what a worker needs, or raise if it cannot be judged on that database."""


class Baseline(Contender):
    def __init__(self, name: str, method: Method) -> None:
        super().__init__(name, method)
        self.approximate = _APPROXIMATE.get(name)

    def plan(self, database: Database, protocols: Sequence[Protocol]) -> RowPlan:
        templates = None if self.name == "palmnet" else self._method.templates
        return RowPlan((SIDE, SIDE), self.name, templates=templates)


class Published(Contender):
    def __init__(self, name: str, file: str | None, method: Method) -> None:
        super().__init__(f"{name}={Path(file).stem}" if file else name, method)
        self._key, self._model = name, model_named(name)
        self.approximate = self._model.approximate
        source = file or bool(method.pretrained and self._model.hub)
        with torch.device("cpu" if source else "meta"):  # which also shows that it can be built
            network = zoo.create(name, 1, source).network
        if source:  # the last two are the classifier's, which is new
            self.weights = to_arrays(network.state_dict())  # type: ignore[union-attr]
            [*kept, _, _] = self.weights.items()
            self.signature = hashlib.sha256(array_bytes(dict(kept))).hexdigest()

    def plan(self, database: Database, protocols: Sequence[Protocol]) -> RowPlan:
        side = self._method.size or (self._model.side if self._method.recipe == "paper" else None)
        size = (side, side) if side else database.dataset.shape[1:]
        build = partial(zoo.create, self._key, len(database.dataset.classes))
        if min(size) < 32:
            raise RaynasError(f"{self.name} needs images of 32x32 or more, not {size}; set size")
        return RowPlan(size, build=build, identities=len(database.dataset.classes))


class Searched(Contender):
    """A run's best architecture at the run's scale, trained from the space's initial weights."""

    def __init__(self, location: str, method: Method) -> None:
        self._result = result = Result(Run.open(location), Passed())
        super().__init__(f"searched: {result.run.folder.name}", method)
        self.signature = json.dumps([result.best.architecture, result.settings.scale])

    def plan(self, database: Database, protocols: Sequence[Protocol]) -> RowPlan:
        result, dataset, side = self._result, database.dataset, self._method.size
        if not result.shape or result.settings.task not in (None, "classification"):
            raise RaynasError(
                f"{result.run.folder.location} did not search for an image classifier"
            )
        self._check_unseen(database, protocols)
        size = (side, side) if side else result.shape[1:]
        supernet = build_supernet(
            result.passed.space_of(result.settings),
            result.settings.scale,
            (dataset.shape[0], *size),
            len(dataset.classes),
            self._method.seed,
        )
        network = supernet.extract(supernet.space.path(result.best.architecture))
        return RowPlan(
            size, build=partial(_unpacked, serialise(network)), identities=len(dataset.classes)
        )

    def _check_unseen(self, database: Database, protocols: Sequence[Protocol]) -> None:
        def place(settings: Any, name: str) -> str:
            source = Path(settings.source).resolve()
            return os.path.normpath(
                (source.parent if settings.layout == "manifest" else source) / name
            )

        data, rows = self._result.settings.data, self._result.splits.to_pylist()
        seen = {place(data, row["name"]) for row in rows if row["split"] in ("train", "validation")}
        for protocol in protocols:
            for name in map(database.dataset.reader.name, database.split(protocol)[1].tolist()):
                if place(database.settings, name) in seen:
                    raise RaynasError(
                        f"{self._result.run.folder.location} searched with {name}, which is a test "
                        f"image of {database.name}; search with --layout, which keeps those out"
                    )


def located(model: str) -> str:
    """Return the model's name or location, in a form that holds from any working directory."""
    name, equals, file = model.partition("=")
    if (key := name.strip().lower()) in (*BASELINES, *zoo.MODELS, "smash"):
        return key + equals + (file and os.path.abspath(os.path.expanduser(file.strip())))
    if "://" not in model and not Folder(model).list("manifests"):
        way_out = suggest(name, [*BASELINES, *zoo.MODELS])
        raise RaynasError(f"there is no model or run {model!r}; {way_out}")
    return model if "://" in model else os.path.abspath(os.path.expanduser(model))


def contender(model: str, method: Method) -> Contender:
    """Return the contender for a model that has been `located`."""
    name, _, file = model.partition("=")
    if name in BASELINES:
        if file:
            raise RaynasError(f"{name} has no weights to load")
        return Baseline(name, method)
    return Searched(model, method) if "/" in name else Published(name, file or None, method)


def _unpacked(network: bytes, weights: object) -> nn.Module:
    return cloudpickle.loads(network)
