"""SGD, Adam, AdamW and Muon. They leave alone weights without a gradient; their state is arrays."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from raynas.errors import RaynasError
from raynas.schema import Section
from raynas.supernet.dim import Region
from raynas.supernet.slicing import compact

MOMENTUM, SQUARES, STEPS, SCALE = BUFFERS = ("momentum:", "squares:", "steps:", "scale:")
_USUAL_SCALE = 0.1  # the root mean square of weights whose relative rate is the given one
_ADAMW = {"learning_rate": 1e-3, "weight_decay": 0.01, "decay_vectors": False}
_DECOUPLED = ("adamw", "muon")
# Muon (Jordan et al., 2024): its polynomial and iterations, and its steps' size beside the rate.
_NEWTON_SCHULZ, _ITERATIONS, _MUON_SCALE = (3.4445, -4.775, 2.0315), 5, 0.32
_MOST_ROWS = 256  # beyond which orthogonalising a layer would take longer than a CPU's whole step
_FEWEST_INPUTS = 4  # channels, so that stems and depthwise convolutions are left to AdamW


class ParameterGroup(Section):
    """The parameters whose names fit a pattern such as `encoder.*`, and how they are trained."""

    match: str
    learning_rate: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat | None = None

    def holds(self, name: str) -> bool:
        """Names are those of a network with its choices made, whatever raynas wraps it in."""
        name = re.sub(r"(^|\.)options\.\d+\.", r"\1", name)
        names = name, name.removeprefix("network.")
        return any(fnmatchcase(n, self.match) or n.startswith(f"{self.match}.") for n in names)


class OptimiserSettings(Section):
    optimiser: Literal["sgd", "adam", "adamw", "muon"] = "sgd"
    """`sgd`, `adam`, `adamw` (other tasks' default), or `muon`: AdamW but for convolutions."""
    learning_rate: PositiveFloat = 0.05
    """The highest rate. With `adamw`, 0.001."""
    relative: bool = False
    """Scale each layer's rate by the size of its first weights, so that one suits many models."""
    momentum: float = Field(default=0.9, gt=0, lt=1)
    """SGD's momentum, or Adam's first beta."""
    nesterov: bool = True
    """Whether SGD's is Nesterov's."""
    weight_decay: NonNegativeFloat = 5e-4
    """Applied only to the weights that a step uses. With `adamw`, 0.01."""
    decay_vectors: bool = True
    """Whether biases and batch norms decay too. With `adamw`, they do not."""
    clip: PositiveFloat | None = 5.0
    """The largest norm of a step's gradient."""
    groups: list[ParameterGroup] = Field(default_factory=list)
    """Parameters with their own rate or decay: `[{match: "encoder.*", learning_rate: 1e-5}]`."""

    @model_validator(mode="before")
    @classmethod
    def _adamw_s_defaults(cls, values: Any) -> Any:
        uses_adamw = isinstance(values, dict) and values.get("optimiser") in _DECOUPLED
        return _ADAMW | values if uses_adamw else values

    @field_validator("groups", mode="before")
    @classmethod
    def _from_json(cls, groups: Any) -> Any:
        return json.loads(groups) if isinstance(groups, str) else groups

    def check_groups(self, names: Iterable[str]) -> None:
        """Raise if a group holds none of the parameters with these names."""
        names = list(names)
        for group in self.groups:
            if not any(map(group.holds, names)):
                raise RaynasError(
                    f"training.groups has {group.match!r}, which matches no parameter; their "
                    f"names are such as {names[-1].removeprefix('network.')!r}"
                )

    def rule_for(self, name: str, weight: Tensor) -> tuple[float, float]:
        """Return the factor on a parameter's rate, and its decay. Its first group counts."""
        group = next((group for group in self.groups if group.holds(name)), None)
        factor = 1.0
        decay = self.weight_decay if self.decay_vectors or weight.ndim > 1 else 0.0
        if group and group.learning_rate is not None:
            factor = group.learning_rate / self.learning_rate
        if group and group.weight_decay is not None:
            decay = group.weight_decay
        return factor, decay


class Optimiser:
    def __init__(self, parameters: Mapping[str, nn.Parameter], settings: OptimiserSettings) -> None:
        self.parameters, self._settings = dict(parameters), settings
        self._rules = {name: settings.rule_for(name, x) for name, x in parameters.items()}
        # Fused SGD cannot mix weights that have momentum with weights that have none yet.
        self.buffers = {
            kind + name: weight.new_zeros(()) if kind == STEPS else torch.zeros_like(weight)
            for kind in ([MOMENTUM] if settings.optimiser == "sgd" else [MOMENTUM, SQUARES, STEPS])
            for name, weight in parameters.items()
        }
        self._unscaled = [n for n, x in parameters.items() if settings.relative and x.ndim > 1]
        self.buffers |= {SCALE + name: parameters[name].new_zeros(()) for name in self._unscaled}

    def take_gradients(self) -> dict[str, Tensor]:
        gradients = {n: p.grad for n, p in self.parameters.items() if p.grad is not None}
        for name in gradients:
            self.parameters[name].grad = None
        return gradients

    @torch.no_grad()
    def step(
        self, gradients: Mapping[str, Tensor], rate: float, regions: Mapping[str, Region] = {}
    ) -> Tensor:
        """Update the weights, unless a gradient is NaN or infinite. Return the gradients' norm.

        Of a weight in `regions`, only that part has a gradient, and only that part changes.
        """
        while self._unscaled:  # at the first step, when a stored state has been loaded
            self._scale(self._unscaled.pop())
        norm, by_rule = nn.utils.get_total_norm(gradients.values()), defaultdict(list)
        for name in gradients:
            by_rule[*self._rules[name], self._is_muon_s(name)].append(name)
        kinds = [MOMENTUM] if self._settings.optimiser == "sgd" else [MOMENTUM, SQUARES]
        tensors: dict[str, Tensor] = {**self.parameters, **self.buffers}
        parts = {
            kind + name: compact(tensors[kind + name], index)
            for name, index in regions.items()
            for kind in ["", *kinds]
        }
        for (factor, decay, is_muon_s), names in by_rule.items():
            own = [gradients[name] for name in names]
            update = self._muon if is_muon_s else self._update
            update(tensors | parts, names, own, norm, factor * rate, decay)
        for name, index in regions.items():
            for kind in ["", *kinds]:
                tensors[kind + name][index] = parts[kind + name]
        return norm

    def _scale(self, name: str) -> None:
        """Factors are rounded to powers of the root of 2, so that layers share fused updates."""
        scale, (factor, decay) = self.buffers[SCALE + name], self._rules[name]
        if not scale:
            size = self.parameters[name].square().mean().sqrt().item() / _USUAL_SCALE
            scale.fill_(2 ** (round(2 * math.log2(size)) / 2) if 0 < size < math.inf else 1)
        self._rules[name] = factor * scale.item(), decay

    def _is_muon_s(self, name: str) -> bool:
        weight = self.parameters[name]
        is_dense = weight.ndim > 2 and weight.shape[1] >= _FEWEST_INPUTS
        is_cheap = is_dense and min(len(weight), weight[0].numel()) <= _MOST_ROWS
        return self._settings.optimiser == "muon" and is_cheap

    def _muon(
        self,
        tensors: Mapping[str, Tensor],
        names: list[str],
        gradients: list[Tensor],
        norm: Tensor,
        rate: float,
        decay: float,
    ) -> None:
        """Step along Nesterov's momentum, with all of its singular values brought near 1."""
        beta, is_sound = self._settings.momentum, norm.isfinite()
        for name, gradient in zip(names, gradients, strict=True):
            weight, momentum = tensors[name], tensors[MOMENTUM + name]
            gradient = gradient.where(is_sound, momentum)
            direction = gradient.lerp(momentum.lerp_(gradient, 1 - beta), beta).flatten(1)
            size = _MUON_SCALE * max(direction.shape) ** 0.5
            step = _orthogonalised(direction).view(weight.shape) * size + decay * weight
            weight.sub_(step * is_sound, alpha=rate)

    def _update(
        self,
        tensors: Mapping[str, Tensor],
        names: list[str],
        gradients: list[Tensor],
        norm: Tensor,
        rate: float,
        decay: float,
    ) -> None:
        def buffers(kind: str) -> list[Any]:
            return [_in_memory_order(tensors[kind + name], tensors[name]) for name in names]

        gradients = [_in_memory_order(x, tensors[n]) for x, n in zip(gradients, names, strict=True)]
        settings, weights = self._settings, buffers("")
        common: dict[str, Any] = {"lr": rate, "weight_decay": decay, "maximize": False}
        # The fused kernels clip and skip by themselves, so the host need not wait for the norm.
        common |= {"fused": True, "found_inf": (~norm.isfinite()).float()}
        common["grad_scale"] = (
            (norm.float() / settings.clip).clamp(min=1) if settings.clip else None
        )
        if settings.optimiser == "sgd":
            common |= {"momentum": settings.momentum, "nesterov": settings.nesterov}
            sgd(weights, gradients, buffers(MOMENTUM), dampening=0.0, **common)
        else:
            common |= {"beta1": settings.momentum, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
            common["decoupled_weight_decay"] = settings.optimiser in _DECOUPLED
            adam(
                weights,
                gradients,
                buffers(MOMENTUM),
                buffers(SQUARES),
                [],
                buffers(STEPS),
                **common,
            )


def _orthogonalised(matrix: Tensor) -> Tensor:
    """torch's own Muon takes only linear layers, and works in bf16, which many CPUs emulate."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T.contiguous()
    (a, b, c), x = _NEWTON_SCHULZ, matrix / (matrix.norm() + 1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _in_memory_order(x: Tensor, weight: Tensor) -> Tensor:
    """On a CPU, the fused kernels would copy each channels-last tensor there and back."""
    return x.movedim(1, -1) if x.ndim == 4 and x.is_cpu and not weight.is_contiguous() else x
