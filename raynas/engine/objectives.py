"""A user's own objectives: functions of a scored path, to be minimised."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from raynas.errors import RaynasError, suggest

Objective = Callable[..., float]

ARGUMENTS = ("module", "architecture", "outputs", "targets", "logits", "labels", "macs", "params")


def arguments_of(name: str, objective: Objective) -> list[str]:
    """Return the parameters that are to be filled."""
    parameters = inspect.signature(objective).parameters.values()
    for parameter in parameters:
        if parameter.name not in ARGUMENTS and parameter.default is parameter.empty:
            raise RaynasError(
                f"the objective {name} takes {parameter.name!r}, which raynas cannot fill; "
                f"{suggest(parameter.name, ARGUMENTS)}"
            )
    return [parameter.name for parameter in parameters if parameter.name in ARGUMENTS]


def objective_values(
    objectives: Mapping[str, Objective], module: Callable[[], Any], **facts: Any
) -> tuple[float, ...]:
    """Return each objective's value. `module` builds the network, for those that take it."""
    facts |= {"logits": facts["outputs"], "labels": facts["targets"]}
    values = []
    for name, objective in objectives.items():
        arguments = {
            argument: module() if argument == "module" else facts[argument]
            for argument in arguments_of(name, objective)
        }
        try:
            values.append(float(objective(**arguments)))
        except Exception as error:
            raise RaynasError(
                f"the objective {name} failed with {error!r} on {facts['architecture']}"
            ) from error
    return tuple(values)
