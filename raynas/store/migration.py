"""Bringing an older run's manifest to the current format, in memory. Its other files stay valid."""

from typing import Any

FORMAT = 2

# What each format's runs did, where a later setting has another default.
_IMPLIED = {
    1: {
        "data": {"stream": False},
        "training": {"sampling": "uniform"},
        "shrinking": {"racing": False, "memory": False, "reliability": 0},
        "confirm": {"trainings": 0},
    },
}


def migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    for old in range(manifest.get("format", FORMAT), FORMAT):
        if old == 1 and manifest["settings"].get("objectives") == ["accuracy"]:
            manifest["settings"]["shrinking"]["bands"] = 1  # they needed a cost objective
        for section, values in _IMPLIED[old].items():
            manifest["settings"][section] = values | manifest["settings"].get(section, {})
    return manifest | {"format": FORMAT}
