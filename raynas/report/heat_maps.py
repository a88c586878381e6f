"""A prior's distributions, as tables for the page to colour."""

from dataclasses import dataclass

from raynas.space.priors import Prior


@dataclass(frozen=True)
class HeatMap:
    title: str
    columns: list[str]
    rows: list[tuple[str, list[float]]]


def heat_maps(prior: Prior) -> list[HeatMap]:
    """One of the roots that share their options, and one for each transition matrix."""
    roots: dict[tuple[str, ...], list[tuple[str, list[float]]]] = {}
    for name, row in prior.marginals.items():
        roots.setdefault(tuple(prior.options[name]), []).append((name, row))
    return [HeatMap("By itself", list(options), rows) for options, rows in roots.items()] + [
        HeatMap(
            f"{name}, after each option of {parent}",
            prior.options[name],
            list(zip(prior.options[parent], matrix, strict=True)),
        )
        for name, parents in prior.transitions.items()
        for parent, matrix in parents.items()
    ]
