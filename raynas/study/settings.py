"""What `raynas evaluate` is asked for."""

from typing import Any, Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, field_validator

from raynas.data.sources import DataSettings
from raynas.engine.optimiser import OptimiserSettings
from raynas.engine.recipes import FINE_TUNING, FROM_SCRATCH
from raynas.engine.trainer import TrainingSettings
from raynas.schema import Section, validated

Protocol = Literal["separate", "mixed"]

FINE_TUNED = "fine_tuning"  # in a stored method, the prefix of the pretrained networks' settings
RECIPES: dict[str, dict[str, Any]] = {
    "default": FROM_SCRATCH | {"batch": 32, "epochs": 40},
    # The study gives no number of epochs.
    "paper": {
        "optimiser": "adam",
        "learning_rate": 5e-5,
        "batch": 4,
        "epochs": 40,
        "schedule": "constant",
        "weight_decay": 0,
        "clip": None,
        "label_smoothing": 0,
        "flip": True,
        "shift": 0,
    },
}


class Method(Section):
    """What all rows of a study share."""

    recipe: Literal["default", "paper"] = "default"
    """How networks are trained: `default`, or `paper` for the study's."""
    training: dict[str, JsonValue] = Field(default_factory=dict)
    """Changes to the recipe: any of a search's `training` settings."""
    pretrained: bool = True
    """Start from ImageNet weights where the model hub has them."""
    size: int | None = Field(default=None, ge=8, le=2048)
    """The side of the networks' images. Default: the database's; with `paper`, their own."""
    templates: PositiveInt = 4
    """The first session's images that CompCode, Ordinal Code, RLOC and LLDP enrol of each palm."""
    shift: int = Field(default=12, ge=0, le=32)
    """The largest shift that those try, in pixels of a 128x128 region."""
    far: float = Field(default=1e-3, gt=0, lt=1)
    """The false accept rate at which TAR is given."""
    seed: NonNegativeInt = 0
    """Decides the initial weights, the batches and the bootstrap."""

    def training_settings(self, pretrained: bool = False) -> TrainingSettings:
        """Return how a network is trained, from published weights or from scratch."""
        recipe = RECIPES[self.recipe]
        if self.recipe == "default" and "optimiser" in self.training:
            recipe = {n: x for n, x in recipe.items() if n not in OptimiserSettings.model_fields}
        elif self.recipe == "default" and pretrained:
            recipe = {name: recipe[name] for name in ("batch", "epochs")} | FINE_TUNING[-1]
        return validated(TrainingSettings, recipe | self.training, "training.")


class StudySettings(Method):
    databases: list[DataSettings] = Field(min_length=1)
    models: list[str] = Field(min_length=1)
    protocols: list[Protocol] = Field(default=["separate"], min_length=1)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cpu`, `cuda`, or `auto` for the GPUs if there are any."""
    threads: PositiveInt | None = None
    """The cores for each row. Default: an even share of at most 8."""

    @field_validator("protocols", mode="before")
    @classmethod
    def _in_any_case(cls, protocols: Any) -> Any:
        return list(dict.fromkeys(str(protocol).lower() for protocol in protocols))

    def method(self) -> dict[str, Any]:
        """Return what rows share, with the recipe written out so that `3` equals `"3"`."""
        shared = self.model_dump(mode="json", include=Method.model_fields.keys() - {"training"})
        for prefix, pretrained in {"training": False, FINE_TUNED: True}.items():
            training = self.training_settings(pretrained).model_dump(mode="json")
            shared |= {f"{prefix}.{name}": value for name, value in training.items()}
        return shared

    def following(self, stored: dict[str, Any]) -> "StudySettings":
        """Return the settings with the recipe of a stored `method` that had one for all networks.

        Studies of version 0.2.0 did, and their further rows must be trained alike.
        """
        if stored.get("recipe") != self.recipe or f"{FINE_TUNED}.epochs" in stored:
            return self
        prefix = "training."
        own = {n.removeprefix(prefix): x for n, x in stored.items() if n.startswith(prefix)}
        return self.model_copy(update={"training": own | self.training})


SETTABLE = (*Method.model_fields, "device", "threads", "data")
