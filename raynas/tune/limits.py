"""Limits on a Tune study: from a raynas space's cost table, or from the user's own function."""

import math
from collections.abc import Callable, Mapping
from functools import partial

from pydantic import TypeAdapter, ValidationError

from raynas.errors import RaynasError
from raynas.schema import explain
from raynas.space.limits import Feasible, Limits, Quantity, parse_milliseconds
from raynas.space.space import LATENCY, SpacePath
from raynas.tune.config_space import Config, ConfigSpace


class ConfigLimits:
    """Upper bounds on a config's costs. `tabled` names the costs that the space's table holds."""

    def __init__(
        self,
        bounds: Mapping[str, float | str],
        cost: Callable[[Config], Mapping[str, float]] | None,
        tabled: tuple[str, ...],
    ) -> None:
        numbers = {n: parse_milliseconds(b) if n == LATENCY else b for n, b in bounds.items()}
        try:
            others = {n: b for n, b in numbers.items() if n not in tabled}
            self._others = TypeAdapter(dict[str, Quantity]).validate_python(others)
            self._tabled = Limits.model_validate({n: b for n, b in bounds.items() if n in tabled})
        except ValidationError as error:
            raise RaynasError(explain(error, "limits.")) from None
        self._cost = cost
        if self._others and cost is None:
            name = next(iter(self._others))
            raise RaynasError(
                f"limits.{name} cannot be checked before a trial; pass cost=, a function from a "
                f"config to {{{name!r}: ...}}"
            )

    def __str__(self) -> str:
        return f"the limits {self._tabled.model_dump(exclude_none=True) | self._others}"

    def on(self, configs: ConfigSpace) -> tuple[Feasible, Callable[[SpacePath], float]]:
        """Return the paths within the table's limits, and a path's excess over the other limits."""
        return Feasible(configs.space, self._tabled), partial(self._excess, configs)

    def _excess(self, configs: ConfigSpace, path: SpacePath) -> float:
        if self._cost is None or not self._others:
            return 0
        costs = self._cost(configs.config(path, real=True))
        if not isinstance(costs, Mapping) or not costs.keys() >= self._others.keys():
            raise RaynasError(f"cost must return a dict with {list(self._others)}, not {costs!r}")
        shares = [costs[name] / bound for name, bound in self._others.items()]
        return sum(math.inf if math.isnan(share) else max(share - 1, 0) for share in shares)
