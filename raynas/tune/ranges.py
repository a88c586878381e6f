"""Tune's numeric domains as ordered lists of values."""

import math

import numpy as np
from ray.tune.search.sample import Float, Integer, LogUniform, Normal, Quantized
from scipy.special import ndtr, ndtri

from raynas.errors import RaynasError

LEVELS = 1025


def range_values(name: str, domain: Float | Integer) -> tuple[list[float], tuple[float, ...]]:
    """The domain's values, and where each lies in its distribution, from 0 to 1.

    A domain with more than LEVELS values is represented by so many of its quantiles.
    """
    sampler, whole = domain.get_sampler(), isinstance(domain, Integer)
    step = sampler.q if isinstance(sampler, Quantized) else int(whole)
    sampler = sampler.sampler if isinstance(sampler, Quantized) else sampler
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
        many = last - first >= LEVELS
        multiples = np.clip(np.rint(values / step), first, last) if many else range(first, last + 1)
        values = np.array(
            [int(m) * step if whole else float(f"{m * step:.15g}") for m in multiples]
        )
    values = np.unique(values)
    if low > high or not len(values):
        raise RaynasError(f"the range {name!r}, {domain.domain_str}, has no values")

    if isinstance(sampler, Normal):
        places = ndtr((values - sampler.mean) / sampler.sd)
    else:
        places = np.log(values) if isinstance(sampler, LogUniform) else values.astype(float)
    return values.tolist(), tuple(((places - places[0]) / (np.ptp(places) or 1)).tolist())
