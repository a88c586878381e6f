"""The settings of a search, which the command line, YAML files and Python all fill."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import (
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)

from raynas.cluster.layout import ClusterSettings
from raynas.data.dataset import DataSettings
from raynas.discriminator.discriminator import DiscriminatorSettings
from raynas.discriminator.labels import Labelling
from raynas.engine.scorer import ScoringSettings
from raynas.engine.trainer import TrainingSettings
from raynas.errors import RaynasError
from raynas.schema import Section, explain
from raynas.space.limits import Limits

Objective = Literal["accuracy", "macs", "params"]


class ShrinkingSettings(Section):
    warmup: float = Field(default=1 / 6, gt=0, lt=1)
    """The share of the training steps that come before the first discriminator."""
    stages: PositiveInt = 5
    """T of Algorithm 1: the number of discriminators."""
    paths: int = Field(default=100, ge=2)
    """k of Algorithm 1: the paths scored for each."""
    ratio: float = Field(default=0.5, gt=0, lt=1)
    """r of Algorithm 1: the share of them that is labelled good."""
    epsilon: float = Field(default=0.1, ge=0, le=1)
    """Eq. 9: the share of paths that is drawn from the whole space all the same."""
    bands: PositiveInt = 4
    """If a cost is an objective, paths compete within so many ranges of it. The paper has 1."""


class SearchSettings(Section):
    algorithm: Literal["nsga2", "random"] = "nsga2"
    """`nsga2` or `random`."""
    evaluations: PositiveInt = 400
    """The distinct paths to score on the trained supernet."""
    population: int = Field(default=50, ge=2)
    """The paths in one generation."""
    asynchronous: bool = False
    """Breed as each score arrives. It keeps a large pool busy, but the result is not repeatable."""


class Settings(Section):
    data: DataSettings
    space: str | None = "nasbench-macro"
    """A built-in space, `module:function` or `file.py:function`."""
    scale: dict[str, JsonValue] = Field(default_factory=dict)
    """Further arguments of the space's function; the built-in ones take `width` and `depth`."""
    method: Literal["pdnas", "spos"] = "pdnas"
    """`pdnas`, or `spos` for the same search without shrinking."""
    objectives: tuple[Objective, ...] = ("accuracy", "macs")
    """What the front trades off: `accuracy`, and any of `macs` and `params`."""
    limits: Limits = Limits()
    seed: NonNegativeInt = 0
    """Decides the splits, the initial weights and every later draw."""
    checkpoint_seconds: PositiveFloat = 60
    """The longest time between saves."""
    training: TrainingSettings = TrainingSettings()
    scoring: ScoringSettings = ScoringSettings()
    shrinking: ShrinkingSettings = ShrinkingSettings()
    discriminator: DiscriminatorSettings = DiscriminatorSettings()
    search: SearchSettings = SearchSettings()
    cluster: ClusterSettings = ClusterSettings()

    @field_validator("objectives", mode="before")
    @classmethod
    def _listed(cls, objectives: Any) -> Any:
        if isinstance(objectives, str):
            return [name.strip() for name in objectives.split(",")]
        return objectives

    @field_validator("objectives")
    @classmethod
    def _accuracy_first(cls, objectives: tuple[Objective, ...]) -> tuple[Objective, ...]:
        return tuple(dict.fromkeys(("accuracy", *objectives)))

    @property
    def labelling(self) -> Labelling:
        shrinking, costs = self.shrinking, self.objectives[1:]
        return (
            Labelling(shrinking.ratio, shrinking.bands, costs[0])
            if costs
            else Labelling(shrinking.ratio)
        )

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        return parse_settings(self.model_dump(), changes)


def parse_settings(*layers: Mapping[str, Any]) -> Settings:
    """Later layers override earlier ones. A name may be dotted, as in `training.epochs`."""
    values: dict[str, Any] = {"data": {}}
    for layer in layers:
        for name, value in layer.items():
            if name in ("data", "data.source") and isinstance(value, str | os.PathLike):
                name, value = "data.source", os.fspath(value)
            section, dot, key = str(name).partition(".")
            value = {key: value} if dot else value
            if isinstance(value, Mapping) and isinstance(values.get(section), Mapping):
                value = {**values[section], **value}
            values[section] = value
    if isinstance(values["data"], Mapping) and "source" not in values["data"]:
        raise RaynasError(
            "no data was given: name a folder of class folders, a Parquet file or 'digits'"
        )
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise RaynasError(explain(error)) from None
