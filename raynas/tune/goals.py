"""Tune's `metric` and `mode`, as objectives to minimise."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ray.tune.utils import flatten_dict

from raynas.errors import RaynasError

Names = str | Sequence[str]


def parse_goals(metric: Names, mode: Names) -> dict[str, str]:
    metrics, modes = ([x] if isinstance(x, str) else list(x) for x in (metric, mode))
    if not metrics or len(modes) != len(metrics) or len(set(metrics)) < len(metrics):
        raise RaynasError(
            f"metric={metric!r} and mode={mode!r} must give distinct metrics and one mode for each"
        )
    if not set(modes) <= {"min", "max"}:
        raise RaynasError(f"mode={mode!r}: each mode must be 'min' or 'max'")
    return dict(zip(metrics, modes, strict=True))


def objectives_of(result: Mapping[str, Any], goals: Mapping[str, str]) -> list[float]:
    """Return a result's metrics as objectives to minimise, with NaN for one that it lacks."""
    flat = flatten_dict(dict(result))
    objectives = []
    for metric, mode in goals.items():
        value = flat.get(metric)
        sign = -1 if mode == "max" else 1
        try:
            objectives.append(math.nan if value is None else sign * float(value))
        except (TypeError, ValueError):
            raise RaynasError(f"metric {metric!r} must be a number, not {value!r}") from None
    return objectives
