"""Tune's numeric domains as ordered lists of values."""

import math
from typing import Any

import numpy as np
from ray.tune.search.sample import Float, Integer, LogUniform, Normal, Quantized
from scipy.special import ndtr, ndtri

from raynas.errors import RaynasError

LEVELS = 1025


def range_values(name: str, domain: Float | Integer) -> tuple[list[float], tuple[float, ...]]:
    """Return the domain's values, and where each lies in its distribution, from 0 to 1.

    A domain with more than LEVELS values is represented by so many of its quantiles.
    """
    sampler, step = _sampler_and_step(domain)
    whole = isinstance(domain, Integer)
    low, high = domain.lower, domain.upper
    if whole and step == 1:
        high -= 1  # randint leaves out its upper bound, and qrandint with q > 1 does not

    if isinstance(sampler, Normal):
        shares = (np.arange(LEVELS) + 0.5) / LEVELS
        values = sampler.mean + sampler.sd * ndtri(shares)
        low, high = values[0], values[-1]
    elif not math.isfinite(high - low):
        raise RaynasError(f"the range {name!r} needs a lower and an upper bound")
    else:
        spacing = np.geomspace if isinstance(sampler, LogUniform) and low <= high else np.linspace
        values = spacing(low, high, LEVELS)
    if step:
        first, last = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9)
        if isinstance(sampler, Normal):
            first, last = round(low / step), round(high / step)
        if isinstance(sampler, LogUniform):
            first = max(first, 1)
        many = last - first >= LEVELS
        multiples = np.clip(np.rint(values / step), first, last) if many else range(first, last + 1)
        values = np.array(
            [int(m) * step if whole else float(f"{m * step:.15g}") for m in multiples]
        )
    values = np.unique(values)
    if low > high or not len(values):
        raise RaynasError(f"the range {name!r}, {domain.domain_str}, has no values")

    places = _places(sampler, values)
    return values.tolist(), tuple(((places - places[0]) / (np.ptp(places) or 1)).tolist())


def range_odds(domain: Float | Integer, values: list[float]) -> tuple[float, ...] | None:
    """Return how often Tune draws each of `range_values`, or None if they are equally likely.

    Tune rounds an integer down to its step, and a float to the nearest step.
    """
    sampler, step = _sampler_and_step(domain)
    whole = isinstance(domain, Integer)
    even = not isinstance(sampler, LogUniform | Normal) and (whole or len(values) == LEVELS)
    if even or not step or len(values) == 1:
        return None
    if whole:
        edges = np.array([*values, values[-1] + step], float)
    else:
        ends = (-np.inf, np.inf) if isinstance(sampler, Normal) else (values[0], values[-1])
        edges = np.array([ends[0], *np.add(values[:-1], values[1:]) / 2, ends[1]])
    shares = np.diff(_places(sampler, edges)) + 1e-12  # so that rounding rules out no value
    return tuple((shares / shares.sum()).tolist())


def _sampler_and_step(domain: Float | Integer) -> tuple[Any, float]:
    """Return the domain's sampler and its step, which is 0 for a continuous range."""
    sampler = domain.get_sampler()
    if isinstance(sampler, Quantized):
        return sampler.sampler, sampler.q
    return sampler, 1 if isinstance(domain, Integer) else 0


def _places(sampler: Any, values: np.ndarray) -> np.ndarray:
    """Return the values on a scale along which the sampler's draws are spread evenly."""
    if isinstance(sampler, Normal):
        return ndtr((values - sampler.mean) / sampler.sd)
    return np.log(values) if isinstance(sampler, LogUniform) else values.astype(float)
