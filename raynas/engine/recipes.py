"""The `training` settings with which searches and studies train a whole network on images."""

from typing import Any

FROM_SCRATCH: dict[str, Any] = {
    "optimiser": "muon",
    "learning_rate": 0.01,
    "momentum": 0.7,
    "weight_decay": 0.1,
    "batch": 64,
    "schedule": "linear",
    "ramp": 0.15,
    "label_smoothing": 0.1,
}

# For a pretrained model with batch norms. The first suits images like those that it was trained on,
# whose features a bolder recipe would spoil. The second suits others, such as drawings.
_FINE_TUNING = {"optimiser": "adamw", "relative": True, "ramp": 0.05, "label_smoothing": 0.1}
FINE_TUNING: tuple[dict[str, Any], ...] = (
    _FINE_TUNING | {"learning_rate": 3e-4, "freeze": 0.02, "freeze_norms": True},
    _FINE_TUNING | {"learning_rate": 1.5e-3, "freeze": 0.0, "freeze_norms": False},
)
