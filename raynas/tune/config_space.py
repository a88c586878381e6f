"""A nested `param_space`, with or without a raynas space, as one space of paths."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from ray.tune.search.sample import Categorical, Domain, Float, Grid, Integer

from raynas.errors import RaynasError, suggest
from raynas.space.diagram import UNREACHED, Clause
from raynas.space.space import Decision, Space, SpacePath
from raynas.tune.placeholders import FUNCTION, REFERENCE, is_placeholder
from raynas.tune.ranges import range_odds, range_values

ARCHITECTURE = "architecture"
Config = dict[str, Any]


@dataclass(frozen=True)
class _Slot:
    """The place of a domain in the `param_space`. Its options may hold further slots."""

    choice: int
    options: list[Any]
    domain: Domain


class ConfigSpace:
    """A `param_space` as a space, with the translation between its configs and paths.

    `objects` are what the placeholders in `param_space` stand for. The choices of `network` come
    first, and go into a config under "architecture".
    """

    def __init__(
        self,
        param_space: Mapping[str, Any],
        network: Space | None,
        objects: Mapping[tuple[str, str], Any],
    ) -> None:
        self._network, self._objects = network, objects
        self._choices = list(network.choices) if network else []
        if network and ARCHITECTURE in param_space:
            raise RaynasError(f"the searcher fills in {ARCHITECTURE!r}; take it out of param_space")
        self._template = self._parse(dict(param_space), "", ())
        if not self._choices:
            raise RaynasError(
                "there is nothing to search: put domains such as tune.choice in param_space, or "
                "give the searcher a space="
            )
        if network:
            products = network.products.items if network.products else ()
            self.space = Space(self._choices, network.charges, (), network.cost_names, products)
        else:
            self.space = Space(self._choices)

    def without_objects(self) -> Self:
        """Return a copy to save, without the objects that the placeholders stand for.

        They may be large, and Tune asks for them again when it restores.
        """
        light = copy.copy(self)
        light._objects = {}
        return light

    def config(self, path: SpacePath, *, real: bool = False) -> Config:
        """Return a path's config for Tune, or with `real` objects in place of its placeholders."""

        def fill(node: Any) -> Any:
            if isinstance(node, _Slot):
                return fill(node.options[path[node.choice]])
            if is_placeholder(node, REFERENCE):
                return self._real(node) if real else node
            return _rebuilt(node, {key: fill(child) for key, child in _children(node)})

        config = fill(self._template)
        if self._network:
            config[ARCHITECTURE] = self._network.architecture(path[: len(self._network.choices)])
        return config

    def locate(self, config: Mapping[str, Any], *, strict: bool = True) -> tuple[SpacePath, Config]:
        """Return the path nearest to a user's config, and that exact config as Tune wants it.

        Unless `strict`, top-level entries that the space does not search are ignored.
        """
        genes = dict.fromkeys(range(len(self._choices)), UNREACHED)
        config = dict(config)
        extra = {}
        if self._network:
            extra[ARCHITECTURE] = config.pop(ARCHITECTURE, {})
            genes |= enumerate(self._network.path(extra[ARCHITECTURE]))
        if not strict:
            config = {key: x for key, x in config.items() if _has_slot(self._template.get(key))}
        exact = self._match(self._template, config, "", genes) | extra
        return tuple(genes.values()), exact

    def _parse(self, node: Any, name: str, clause: Clause) -> Any:
        is_grid_dict = isinstance(node, dict) and "grid_search" in node
        if is_grid_dict or isinstance(getattr(node, "sampler", None), Grid):
            raise RaynasError(
                f"{name!r} is a grid_search, which a searcher cannot steer; use tune.choice, and "
                "num_samples=-1 to try every value"
            )
        if isinstance(node, Categorical | Float | Integer):
            return self._slot(node, name, clause)
        if isinstance(node, Domain) or is_placeholder(node, FUNCTION):
            raise RaynasError(
                f"{name!r} is a sample_from or another domain that a searcher cannot see into; use "
                "tune.choice or a range, and compute derived values in the trainable"
            )
        parsed = {
            key: self._parse(child, _join(name, key), clause) for key, child in _children(node)
        }
        return _rebuilt(node, parsed)

    def _slot(self, domain: Categorical | Float | Integer, name: str, clause: Clause) -> _Slot:
        choice = len(self._choices)
        if not isinstance(domain, Categorical):
            values, positions = range_values(name, domain)
            odds = range_odds(domain, values)
            self._choices.append(
                Decision(name, tuple(map(str, values)), frozenset({clause}), positions, odds)
            )
            return _Slot(choice, values, domain)
        distinct: dict[str, Any] = {}
        repeats: Counter[str] = Counter()
        for index, category in enumerate(domain.categories):
            label = self._label(category) or f"{name}#{index}"
            if label in distinct and not self.equal(distinct[label], category):
                label = f"{label}#{index}"
            distinct.setdefault(label, category)
            repeats[label] += 1
        if not distinct:
            raise RaynasError(f"the choice {name!r} has no options")
        shares = tuple(count / repeats.total() for count in repeats.values())
        odds = shares if len(set(shares)) > 1 else None
        self._choices.append(Decision(name, tuple(distinct), frozenset({clause}), odds=odds))
        options = [
            self._parse(c, name, (*clause, (choice, i))) for i, c in enumerate(distinct.values())
        ]
        return _Slot(choice, options, domain)

    def _label(self, node: Any) -> str | None:
        """Return a name that equal options of different choices share, in every process."""
        node = self._real(node)
        if node is None or isinstance(node, str | int | float | np.generic):
            return repr(node)
        if _is_container(node):
            labels = {key: self._label(child) for key, child in _children(node)}
            return None if None in labels.values() else repr(_rebuilt(node, labels))
        return getattr(node, "__qualname__", None)

    def _match(self, node: Any, value: Any, name: str, genes: dict[int, int]) -> Any:
        if isinstance(node, _Slot):
            return self._match_slot(node, value, name, genes)
        if not _is_container(node):
            if not self.equal(node, value):
                raise RaynasError(f"{name!r} is {value!r}, but the space has {self._real(node)!r}")
            return node
        if not _is_container(value) or isinstance(value, dict) != isinstance(node, dict):
            raise RaynasError(f"{name!r} is {value!r}, but the space has a {type(node).__name__}")
        given, expected = dict(_children(value)), dict(_children(node))
        if unknown := given.keys() - expected.keys():
            key = next(iter(unknown))
            raise RaynasError(
                f"the space has no {_join(name, key)!r}; {suggest(key, map(str, expected))}"
            )
        matched = {}
        for key, child in expected.items():
            if key in given:
                matched[key] = self._match(child, given[key], _join(name, key), genes)
            elif _has_slot(child) or not isinstance(node, dict):
                raise RaynasError(f"no value is given for {_join(name, key)!r}")
            else:
                matched[key] = child
        return _rebuilt(node, matched)

    def _match_slot(self, slot: _Slot, value: Any, name: str, genes: dict[int, int]) -> Any:
        domain = slot.domain
        if isinstance(domain, Float | Integer):
            value = value.item() if isinstance(value, np.number) else value
            if isinstance(value, int | float) and domain.lower <= value <= domain.upper:
                genes[slot.choice] = int(np.abs(np.subtract(slot.options, value)).argmin())
                return value
            raise RaynasError(f"{name!r} is {value!r}, which is not in {domain.domain_str}")
        # Exact matches first: 1 equals True, and one dict may hold a part of another.
        label = self._label(value)
        labels = self._choices[slot.choice].options
        for index in sorted(range(len(labels)), key=lambda i: labels[i] != label):
            nested = {slot.choice: index}
            try:
                matched = self._match(slot.options[index], value, name, nested)
            except RaynasError:
                continue
            genes |= nested
            return matched
        raise RaynasError(f"{name!r} is {value!r}, which is not among its options")

    def _real(self, node: Any) -> Any:
        return self._objects.get(node, node) if is_placeholder(node, REFERENCE) else node

    def equal(self, first: Any, second: Any) -> bool:
        first, second = self._real(first), self._real(second)
        if _is_container(first) and _is_container(second):
            ours, theirs = dict(_children(first)), dict(_children(second))
            if ours.keys() != theirs.keys():
                return False
            return all(self.equal(ours[key], theirs[key]) for key in ours)
        if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
            return np.array_equal(first, second)
        if type(first) is type(second) and type(first).__eq__ is object.__eq__:
            # Tune copies objects, so those that compare by identity are known by how they print.
            return repr(first) == repr(second)
        return first is second or (first == second) is True or (first == second) is np.True_


def _is_container(node: Any) -> bool:
    return type(node) in (dict, list, tuple) and not is_placeholder(node, REFERENCE)


def _children(node: Any) -> Iterator[tuple[Any, Any]]:
    if _is_container(node):
        yield from node.items() if isinstance(node, dict) else enumerate(node)


def _rebuilt(node: Any, children: dict[Any, Any]) -> Any:
    if not _is_container(node):
        return node
    return children if isinstance(node, dict) else type(node)(children.values())


def _has_slot(node: Any) -> bool:
    return isinstance(node, _Slot) or any(_has_slot(child) for _, child in _children(node))


def _join(name: str, key: Any) -> str:
    return f"{name}/{key}" if name else str(key)
