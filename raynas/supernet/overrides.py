"""Changing how modules run within a block. Outside it they can be copied and exported."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

Overrides = dict[tuple[nn.Module, str], Callable[..., Any]]  # by module and name of method


@contextmanager
def overridden(overrides: Mapping[tuple[nn.Module, str], Callable[..., Any]]) -> Iterator[None]:
    """Within the block, each function stands in for that method of that module."""
    before = {key: vars(key[0]).get(key[1]) for key in overrides}
    for (module, method), function in overrides.items():
        vars(module)[method] = function
    try:
        yield
    finally:
        for (module, method), own in before.items():
            del vars(module)[method]
            if own:
                vars(module)[method] = own


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Within the block the network is in evaluation mode. Each part then returns to its own."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
