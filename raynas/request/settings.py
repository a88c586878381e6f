"""The settings of a search, which the command line, YAML files and Python all fill."""

import json
import os
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from raynas.cluster.layout import ClusterSettings
from raynas.darts.trainer import DartsSettings
from raynas.data.sources import KINDS, DataSettings
from raynas.discriminator.discriminator import DiscriminatorSettings
from raynas.discriminator.shrinker import Rule, ShrinkingSettings
from raynas.engine.runtimes import LatencySettings
from raynas.engine.scorer import ScoringSettings
from raynas.engine.trainer import TrainingSettings
from raynas.errors import RaynasError, suggest
from raynas.request.durations import parse_duration
from raynas.request.imports import import_path
from raynas.schema import Section, validated
from raynas.space.limits import Limits
from raynas.space.space import COSTS, LATENCY, Architecture

AUTO = "auto"  # the space that is chosen for the data and the limits
FIXED_SPACE = "nasbench-macro"  # the default where that cannot be
OBJECTIVES = ("score", *COSTS, LATENCY)
TARGETS = {  # what each built-in task reads as its targets
    "classification": "classes",
    "regression": "numbers",
    "multilabel": "tags",
    "segmentation": "masks",
}
_NO_RATE = 1e-12
UNNAMED = ":"  # stands for a task, a teacher or a searcher from a program, which has no import path


def objective_name(objective: Any) -> str:
    """Return its column, from a name, an import path or a function."""
    if isinstance(objective, str):
        return objective.rpartition(":")[2]
    return getattr(objective, "__name__", type(objective).__name__)


# Each method's own defaults, which a user's settings override like any other.
_AS_PUBLISHED = {"training": {"sampling": "uniform"}, "confirm": {"trainings": 0}}
_PARTIAL = {"partial": 4, "warmup": 0.3}
_METHODS: dict[str, dict[str, Any]] = {
    "pc-darts": {"darts": _PARTIAL},
    "map-darts": {"darts": {"weight_decay": 0}},
    "map-pc-darts": {"darts": _PARTIAL | {"weight_decay": 0}},
    "random": {"confirm": {"random": 0, "stop_early": False}},
    "spos": _AS_PUBLISHED,
    "pdnas-paper": _AS_PUBLISHED
    | {
        "shrinking": {
            "warmup": 1 / 6,
            "stages": 5,
            "bands": 1,
            "racing": False,
            "memory": False,
            "reliability": 0,
        }
    },
}


def _by_path(thing: Any) -> str:
    return import_path(thing) or UNNAMED


class ConfirmSettings(Section):
    trainings: NonNegativeInt = 10
    """Finalists that are trained stand-alone, the supernet's pick and the largest path first."""
    random: NonNegativeInt = 2
    """Random paths of the best finalist's size that are trained after them, for comparison."""
    epochs: PositiveInt | PositiveFloat | None = None
    """Of each. Default: a sixth of `training.epochs` (if pretrained, all), or 200 steps."""
    parallel: PositiveInt | None = None
    """The trainings in a round. Default: one for each trainer, but at least three rounds."""
    stop_early: bool = True
    """Stop a weak one after a third of its steps, and the stage when none could clearly win."""


class ElasticSettings(Section):
    original_epochs: NonNegativeInt | NonNegativeFloat = 3
    """Of training the whole model first. Give 0 if it is trained for this task."""
    recipes: list[dict[str, JsonValue]] = Field(default_factory=list)
    """Changes to `training` for that, as `[{"ramp": 0.1}]`. Short trials choose among several."""
    supernet_share: NonNegativeFloat = 0.25
    """The supernet's steps, as a share of `training.epochs`. It only ranks paths, so 0 may do."""
    budgets: PositiveInt | None = None
    """The networks to search and fine-tune, each at half the cost of the one before. Default: 4."""
    rivals: PositiveInt = 1
    """The finalists of the first budget, with the baseline. Successive halving leaves one."""
    refit: bool = False
    """End each network's training with a fit that also uses the validation images."""

    @field_validator("recipes", mode="before")
    @classmethod
    def _from_json(cls, recipes: Any) -> Any:
        return json.loads(recipes) if isinstance(recipes, str) else recipes

    @field_validator("recipes")
    @classmethod
    def _typed(cls, recipes: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [
            validated(TrainingSettings, x, "elastic.recipes.").model_dump(
                mode="json", include=set(x)
            )
            for x in recipes
        ]


class SearchSettings(Section):
    algorithm: Annotated[str, BeforeValidator(_by_path)] = "nsga2"
    """`nsga2`, `random`, or [your own searcher](tasks.md#your-own-searcher) as `file.py:Class`."""
    evaluations: PositiveInt = 400
    """The distinct paths to score on the trained supernet."""
    population: int = Field(default=50, ge=2)
    """The paths in one generation."""
    asynchronous: bool = False
    """Breed as each score arrives. It keeps a large pool busy, but the result is not repeatable."""


class Settings(Section):
    data: DataSettings
    task: Annotated[str, BeforeValidator(_by_path)] | None = None
    """`classification` (default), `regression`, `multilabel`, `segmentation` or `file.py:task`."""
    space: str | None = AUTO
    """`auto`, a built-in space, `timm:NAME`, or your `file.py:function`."""
    pretrained: bool = True
    """Whether `auto` and `timm:NAME` start from published weights."""
    scale: dict[str, JsonValue] = Field(default_factory=dict)
    """Further arguments of the space's function, such as `width`."""
    method: Literal[
        "pdnas", "pdnas-paper", "spos", "darts", "pc-darts", "map-darts", "map-pc-darts", "random"
    ] = "pdnas"
    """`pdnas`, `pdnas-paper`, `spos`, `random`; `darts` or `pc-darts`, also after `map-`."""
    teacher: Annotated[str, BeforeValidator(_by_path)] | None = None
    """A trained module to distil from, as `file.py:name`. If pretrained, default: the original."""
    prior: str | None = None
    """A file from `raynas priors`. MAP-DARTS starts from it, and other methods draw paths by it."""
    objectives: tuple[str, ...] = ("score", "macs")
    """What the front trades the score against: `macs`, `params`, `latency`, `file.py:function`."""
    limits: Limits = Limits()
    latency: LatencySettings = LatencySettings()
    seed: NonNegativeInt = 0
    """Decides the splits, the initial weights and every later draw."""
    time: Annotated[float, BeforeValidator(parse_duration), Field(gt=0)] | None = None
    """For the whole search, such as `20m`. It sets the epochs, and lowers other counts to fit."""
    checkpoint_seconds: PositiveFloat = 60
    """The longest time between saves."""
    training: TrainingSettings = TrainingSettings()
    scoring: ScoringSettings = ScoringSettings()
    shrinking: ShrinkingSettings = ShrinkingSettings()
    discriminator: DiscriminatorSettings = DiscriminatorSettings()
    darts: DartsSettings = DartsSettings()
    elastic: ElasticSettings = ElasticSettings()
    search: SearchSettings = SearchSettings()
    confirm: ConfirmSettings = ConfirmSettings()
    cluster: ClusterSettings = ClusterSettings()
    origin: str | None = None
    """Set by `search --from` and `retrain`: the run that they started from."""
    architecture: Architecture | None = None
    """Set by `retrain`: the one path that it trains."""

    @field_validator("objectives", mode="before")
    @classmethod
    def _listed(cls, objectives: Any) -> Any:
        if isinstance(objectives, str):
            objectives = [name.strip() for name in objectives.split(",")]
        if not isinstance(objectives, list | tuple):
            return objectives
        return [import_path(entry) or f":{objective_name(entry)}" for entry in objectives]

    @field_validator("objectives")
    @classmethod
    def _score_first(cls, objectives: tuple[str, ...]) -> tuple[str, ...]:
        objectives = tuple("score" if entry == "accuracy" else entry for entry in objectives)
        for entry in objectives:
            if ":" not in entry and entry not in OBJECTIVES:
                way_out = suggest(entry, ("accuracy", *OBJECTIVES))
                raise ValueError(
                    f"there is no objective {entry!r}; {way_out} (your own is given as "
                    "file.py:function)"
                )
        return tuple(dict.fromkeys(("score", *objectives)))

    @field_validator("task")
    @classmethod
    def _known_task(cls, task: str | None) -> str | None:
        if task and ":" not in task and task not in TARGETS:
            way_out = f"{suggest(task, TARGETS)} (your own is given as file.py:task)"
            raise ValueError(f"there is no task {task!r}; {way_out}")
        return task

    @model_validator(mode="after")
    def _fit_the_method(self) -> Self:
        if self.scoring.metric in ("arr", "eer") and not self.data.layout:
            raise ValueError(f"{self.scoring.metric} needs a database with sessions; give --layout")
        if self.scoring.metric != "auto" and self.task not in (None, "classification"):
            raise ValueError("scoring.metric and --layout are for classification; leave out --task")
        if self.method in ("darts", "pc-darts") and (self.prior or self.darts.warmup == 1):
            raise ValueError(f"{self.method} has no use for a prior; choose map-{self.method}")
        if self.darts.warmup == 1 and not self.prior:
            raise ValueError("darts.warmup=1 skips the search, and so needs a prior")
        if self.darts != DartsSettings() and not self.method.endswith("darts"):
            raise ValueError(f"darts settings have no effect on the method {self.method}")
        return self

    @property
    def user_objectives(self) -> dict[str, str]:
        """By name, each one's import path, or `:name` if it has none."""
        return {objective_name(entry): entry for entry in self.objectives if ":" in entry}

    @property
    def is_elastic(self) -> bool:
        """Whether the space is inside one model, once the run's inputs have been read."""
        return self.elastic.budgets is not None

    @property
    def original_training(self) -> TrainingSettings:
        """How a model is trained as a whole, before the search."""
        changes = next(iter(self.elastic.recipes), {})
        training = TrainingSettings.model_validate(self.training.model_dump() | changes)
        return training.model_copy(update={"epochs": self.elastic.original_epochs})

    def supernet_training(self, examples: int) -> TrainingSettings:
        """Return how the trainers train together, once any original is trained."""
        training = self.training
        if not self.is_elastic:
            return training
        changes: dict[str, Any] = {"freeze_norms": False}  # no path has its own statistics there
        if not self.architecture:
            least = (self.shrinking.stages + 1) / training.steps(examples)
            if not self.elastic.supernet_share:  # its steps only number the stages
                changes["learning_rate"] = _NO_RATE
            changes["epochs"] = max(self.elastic.supernet_share, least) * training.epochs
        return training.model_copy(update=changes)

    def first_step(self, examples: int) -> int:
        """Return the step at which the supernet's own training begins."""
        return self.original_training.steps(examples) if self.is_elastic else 0

    @property
    def needs_a_fixed_space(self) -> str | None:
        """A setting that has a meaning only in a space that is known beforehand, if any."""
        given = {
            f"method={self.method}": self.method not in ("pdnas", "spos"),
            "prior": self.prior,
            "scale": self.scale,
            "latency.table": self.latency.table,
        }
        return next((name for name, is_given in given.items() if is_given), None)

    @property
    def has_baseline(self) -> bool:
        """Whether the uncut model is among the finalists, and the first budget gets most time."""
        return self.elastic.rivals > 1

    @property
    def needs_latency(self) -> bool:
        return LATENCY in self.objectives or self.limits.latency is not None

    @property
    def reading(self) -> DataSettings:
        """The `data` settings. Random crops are cut from the originals, so those are streamed."""
        cropped = self.training.crop < 1
        return self.data.model_copy(update={"stream": True}) if cropped else self.data

    @property
    def rule(self) -> Rule:
        """The rule of shrinking. With only a user's objective to trade, MACs stand in for it."""
        others = self.objectives[1:]
        traded = next((name for name in others if name in OBJECTIVES), "macs") if others else None
        budgets = self.elastic.budgets or 0
        return Rule(self.shrinking, self.discriminator, self.limits, traded, self.seed, budgets)

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        return parse_settings(self.model_dump(exclude_unset=True), changes)

    def with_defaults(self, section: str, defaults: Mapping[str, Any]) -> "Settings":
        """Return these settings with other defaults for what the user has left out of a section."""
        given = getattr(self, section).model_dump(exclude_unset=True)
        return self.changed({section: {**defaults, **given}})


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Return one layer, in which later ones win. A name may be dotted: `training.epochs`."""
    values: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            if name in ("data", "data.source") and isinstance(value, str | os.PathLike):
                name, value = "data.source", os.fspath(value)
            section, dot, key = str(name).partition(".")
            value = {key: value} if dot else value
            if isinstance(value, Mapping) and isinstance(values.get(section), Mapping):
                value = {**values[section], **value}
            values[section] = value
    return values


def as_arguments(
    *layers: Mapping[str, Any], known: Collection[str] = tuple(Settings.model_fields)
) -> dict[str, Any]:
    """Return them merged, to be passed by keyword to a function with other parameters too."""
    for name in (values := merged(*layers)).keys() - known:
        raise RaynasError(f"there is no setting {name!r}; {suggest(name, known)}")
    return values


def _with_metric(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values with `arr` or `eer` moved from the objectives to the metric."""
    given = values.get("objectives", ())
    given = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
    if not (isinstance(given, list | tuple) and isinstance(values.get("scoring", {}), Mapping)):
        return values
    if len(named := [name for name in ("arr", "eer") if name in given]) > 1:
        raise RaynasError("give arr or eer as an objective, not both; the other breaks its ties")
    if named:
        others = [objective for objective in given if objective not in named]
        return merged(values, {"objectives": others, "scoring.metric": named[0]})
    matching = validated(DataSettings, values["data"], "data.").layout
    return merged({"scoring.metric": "arr"}, values) if matching else values


def parse_settings(*layers: Mapping[str, Any]) -> Settings:
    values = merged({"data": {}}, *layers)
    asked = values.get("confirm", {})
    for section, defaults in _METHODS.get(str(values.get("method")), {}).items():
        if isinstance(given := values.get(section, {}), Mapping):
            values[section] = {**defaults, **given}
    if isinstance(values["data"], Mapping) and "source" not in values["data"]:
        raise RaynasError(f"no data was given: name {KINDS}")
    if targets := TARGETS.get(str(values.get("task"))):
        values = merged(values, {"data.targets": targets})
    if targets == "masks" and values.get("space", AUTO) == AUTO:
        values["space"] = "unet"
    settings = validated(Settings, _with_metric(values))
    if "space" not in values and settings.needs_a_fixed_space:
        settings = settings.model_copy(update={"space": FIXED_SPACE})
    if isinstance(asked, Mapping) and "trainings" not in asked:
        # A method's number is only a default, which a pretrained model replaces.
        settings.confirm.model_fields_set.discard("trainings")
    return settings
