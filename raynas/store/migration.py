"""Bringing an older run's manifest to the current format, in memory. Its other files stay valid."""

from typing import Any

FORMAT = 3

# Up to format 2, these words reached a space's unannotated parameters as True or False.
LOOSE = "true or false unless annotated"
_TRUTH_WORDS = ("on", "off", "yes", "no", "y", "n", "t", "f")

# What each format's runs did, where a later setting has another default.
_IMPLIED: dict[int, dict[str, dict[str, Any]]] = {
    1: {
        "data": {"stream": False},
        "training": {"sampling": "uniform"},
        "shrinking": {"racing": False, "memory": False, "reliability": 0},
        "confirm": {"trainings": 0},
    },
    2: {
        "scoring": {"metric": "accuracy"},
        "data": {"literal": True, "range": [0, 65535], "targets": "classes"},
    },
}


def migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    for old in range(manifest.get("format", FORMAT), FORMAT):
        if old == 1 and manifest["settings"].get("objectives") == ["accuracy"]:
            manifest["settings"]["shrinking"]["bands"] = 1  # they needed a cost objective
        if old == 2:
            manifest["settings"]["scale"] = migrated_scale(manifest["settings"].get("scale", {}))
        for section, values in _IMPLIED[old].items():
            manifest["settings"][section] = values | manifest["settings"].get(section, {})
        if old == 2:
            _name_the_metric(manifest)
    return manifest | {"format": FORMAT}


def _name_the_metric(manifest: dict[str, Any]) -> None:
    """Up to format 2, every score was an `accuracy`, which for an EER held one minus the rate."""
    name = manifest["settings"]["scoring"]["metric"]
    tested = manifest.get("test_accuracy")
    mode, perfect = ("min", 0) if name == "eer" else ("max", 1)
    manifest["metric"] = {"name": name, "mode": mode, "perfect": perfect, "fraction": True}
    manifest["outputs"] = "logits" if name == "accuracy" else "embeddings"
    manifest["test_score"] = 1 - tested if name == "eer" and tested is not None else tested


def migrated_scale(scale: dict[str, Any]) -> dict[str, Any]:
    return {
        name: {LOOSE: value} if str(value).lower() in _TRUTH_WORDS else value
        for name, value in scale.items()
    }
