"""A prior's distributions, as tables for the page to colour."""

from dataclasses import dataclass

from raynas.space.priors import Prior


@dataclass(frozen=True)
class HeatMap:
    title: str
    columns: list[str]
    rows: list[tuple[str, list[float]]]


def heat_maps(prior: Prior) -> list[HeatMap]:
    """Return a map for each group of roots with the same options, and one for each transition."""
    roots: dict[tuple[str, ...], list[tuple[str, list[float]]]] = {}
    for name, row in prior.marginals.items():
        roots.setdefault(tuple(prior.options[name]), []).append((name, row))
    maps = [HeatMap("By itself", list(options), rows) for options, rows in roots.items()]
    for name, parents in prior.transitions.items():
        for parent, matrix in parents.items():
            title = f"{name}, after each option of {parent}"
            rows = list(zip(prior.options[parent], matrix, strict=True))
            maps.append(HeatMap(title, prior.options[name], rows))
    return maps
